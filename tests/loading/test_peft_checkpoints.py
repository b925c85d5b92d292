import shutil
from types import SimpleNamespace

import pytest
import torch
from checkpoints import assert_runs_as, configure, rewrite
from families import saved
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tiny import END_OF_TURN, EOS, VOCAB, save_tiny, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from wrappers import build_wrapper

from kvfork import LLM

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def save_lora(base, folder, loader=AutoModelForCausalLM, safe_serialization=True, **settings):
    """Returns the model with its adapter."""
    settings = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **settings}
    torch.manual_seed(0)
    model = loader.from_pretrained(base, experts_implementation="eager")
    model = get_peft_model(model, LoraConfig(**settings)).eval()
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
@pytest.mark.parametrize("beside", [True, False])
def test_an_adapter_beside_its_base_or_alone(make_llm, tmp_path, kind, beside):
    base = save_tiny(tmp_path / "base", kind)
    folder = base if beside else tmp_path / "lora"
    model = save_lora(base, folder)
    if beside:
        configure(folder, CONFIG, base_model_name_or_path="not a place")
    generator = torch.get_rng_state()
    llm = make_llm(folder)
    assert torch.equal(torch.get_rng_state(), generator)
    assert llm.implementation == ("tuned" if kind == "llama" else "transformers")
    assert_runs_as(llm, model)
    assert llm.tokenizer.chat_template
    assert llm.client.limits.eos_token_ids == {EOS, END_OF_TURN}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("biased", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("biased", {"target_modules": ["embed_tokens"], "safe_serialization": False}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_other_adapters(make_llm, tmp_path, name, settings):
    model = save_lora(saved(name), tmp_path, **settings)
    assert_runs_as(make_llm(tmp_path), model)


@pytest.mark.parametrize(
    ("kind", "loader"),
    [
        ("mistral3", AutoModelForImageTextToText),
        ("qwen3_5", AutoModelForImageTextToText),
        ("qwen3_5", AutoModelForCausalLM),
    ],
)
def test_an_adapter_of_a_wrapper(make_llm, tmp_path, kind, loader):
    build_wrapper(kind).save_pretrained(tmp_path / "base")
    model = save_lora(tmp_path / "base", tmp_path / "lora", loader)
    assert_runs_as(make_llm(tmp_path / "lora"), model)


@pytest.mark.parametrize(("kind", "tower"), [("mistral3", ""), ("gemma3", "vision_model.")])
def test_an_adapter_from_before_the_wrappers_were_renamed(make_llm, tmp_path, kind, tower):
    build_wrapper(kind).save_pretrained(tmp_path / "base")
    model = save_lora(tmp_path / "base", tmp_path, AutoModelForImageTextToText)

    def old(name):
        name = name.replace(".model.language_model.", ".language_model.model.")
        return name.replace(".model.model.vision_tower.", f".model.vision_tower.{tower}")

    rewrite(tmp_path, lambda tensors: {old(name): one for name, one in tensors.items()}, WEIGHTS)
    assert_runs_as(make_llm(tmp_path), model)


def test_what_a_trainer_leaves_beside_an_adapter(make_llm, tiny_model, tmp_path):
    model, tokenizer = save_lora(tiny_model, tmp_path), tiny_tokenizer()
    tokenizer.eos_token = "<s>"
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    llm = make_llm(tmp_path)
    assert_runs_as(llm, model)
    assert llm.client.limits.eos_token_ids == {0, EOS, END_OF_TURN}


@pytest.mark.parametrize(
    ("kind", "size", "settings"),
    [
        ("llama", VOCAB + 2, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", VOCAB + 2, {"trainable_token_indices": [VOCAB, VOCAB + 1]}),
        ("llama", VOCAB + 64, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("olmo2", VOCAB + 2, {}),
    ],
)
def test_an_adapter_with_added_tokens(make_llm, tmp_path, kind, size, settings):
    def resized(base, **options):
        model = AutoModelForCausalLM.from_pretrained(base, **options)
        model.resize_token_embeddings(size)
        return model

    base, tokenizer = save_tiny(tmp_path / "base", kind), tiny_tokenizer()
    model = save_lora(base, tmp_path, SimpleNamespace(from_pretrained=resized), **settings)
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained(tmp_path)
    llm = make_llm(tmp_path)
    assert_runs_as(llm, model)
    expected = model(input_ids=torch.tensor([tokenizer.encode("<a>x<b>")])).logits[:, -1]
    torch.testing.assert_close(
        llm.next_logprobs("<a>x<b>"), expected.log_softmax(1), atol=1e-3, rtol=0
    )


A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (WEIGHTS, lambda t: {k: t[k] for k in t if k != A}, "missing .*0.self_attn.q_proj.lora_A"),
        (WEIGHTS, lambda t: t | {A: t[A][1:]}, "size mismatch for .*lora_A"),
        (WEIGHTS, lambda t: t | {A.replace(".0.", ".7."): t[A]}, "unexpected .*layers.7"),
        ("model.safetensors", lambda t: dict(list(t.items())[1:]), "checkpoint has no tensor"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, file, change, message):
    save_lora(folder, folder)
    rewrite(folder, change, file)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_an_adapter_that_cannot_run_is_refused(tiny_model, tmp_path, monkeypatch):
    save_lora(tiny_model, tmp_path)
    for base, message in [(None, "no base_model_name_or_path"), ("/no/base", "base model '/no/")]:
        configure(tmp_path, CONFIG, base_model_name_or_path=base)
        with pytest.raises(ValueError, match=message):
            LLM(tmp_path)
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match=r"(?i)prompt"):
        LLM(tmp_path)
    (tmp_path / WEIGHTS).unlink()
    with pytest.raises(ValueError, match=f"but no {WEIGHTS}"):
        LLM(tmp_path)
    monkeypatch.setattr("kvfork.loading.sources.peft_checkpoint.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"kvfork\[peft\]"):
        LLM(tmp_path)
