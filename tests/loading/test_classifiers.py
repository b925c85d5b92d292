"""Models with a classification head, from every source and on every family."""

import warnings
from copy import deepcopy

import pytest
import torch
from classifiers import assert_close, classifier, judge, rewards_under, save, with_head
from families import CASES, saved
from tiny import EOS, prompt_of, reference, runner_of
from torch import nn
from transformers import AutoModelForSequenceClassification, LlamaForSequenceClassification
from wrappers import WRAPPED, build_wrapper

from kvfork.planner.configs import cache_size

STEM = prompt_of(21)
PROMPTS = [STEM, [*STEM, 5, 6], [*STEM, 5, 7, EOS, EOS], [*STEM[:9], EOS, 8], [EOS, EOS]]


def adapted(model, **settings):
    from peft import LoraConfig, get_peft_model

    usual = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    model = get_peft_model(model, LoraConfig(**usual | settings)).eval()
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.normal_(0, 0.2)
    return model


@pytest.mark.grid("qwen3_5", "gemma2")
@pytest.mark.parametrize("name", [*CASES, *(f"wrapped_{kind}" for kind in WRAPPED)])
def test_every_family_takes_a_head(make_llm, name, backend):
    """transformers has a classifier for only some, so the head goes on its final states."""
    kind = name.removeprefix("wrapped_")
    model = reference(saved(name)) if kind == name else build_wrapper(kind)
    head = nn.Linear(model.config.get_text_config().hidden_size, 2)
    llm = make_llm(with_head(model, "AnyForTokenClassification", head), backend=backend)
    with torch.no_grad():
        states = [model.model(torch.tensor([one]), use_cache=False)[0][0, -1] for one in PROMPTS]
        assert_close(llm.rewards(PROMPTS), head(torch.stack(states)))
    assert llm.implementation == "tuned"


NATIVE = ["llama2", "gemma2", "gpt_oss", "mixtral", "phi3", "qwen2", "qwen3_moe", "qwen3_next"]
FALLBACK = ["gpt2", "gpt_neox", "starcoder2"]


@pytest.mark.grid("llama2", "gpt2")
@pytest.mark.parametrize("per_token", [False, True], ids=["sequence", "token"])
@pytest.mark.parametrize("name", NATIVE + FALLBACK)
def test_classifiers_match_transformers_live_and_saved(make_llm, name, per_token):
    model = classifier(name, per_token)
    for llm in make_llm(model), make_llm(save(model), backend="torch"):
        assert_close(llm.rewards(PROMPTS), rewards_under(model, PROMPTS))
        assert (llm.implementation == "tuned") == (name in NATIVE)


@pytest.mark.grid(0)
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_wrapper_pads_as_its_text_model_does(make_llm, kind):
    config = build_wrapper(kind, pad_token_id=EOS).config
    model = AutoModelForSequenceClassification.from_config(config).eval()
    for source in model, save(model):
        assert_close(make_llm(source).rewards(PROMPTS), rewards_under(model, PROMPTS))


@pytest.mark.parametrize(
    ("architecture", "labels"), [("Qwen2ForRewardModel", 1), ("Qwen2ForProcessRewardModel", 2)]
)
def test_the_heads_of_two_layers(make_llm, caplog, architecture, labels):
    model = reference(saved("qwen2"))
    head = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, labels))
    llm = make_llm(with_head(model, architecture, head))
    with torch.no_grad():
        assert_close(llm.rewards([STEM])[0], head(model.model(torch.tensor([STEM]))[0][0, -1]))
    assert not caplog.records  # Of the `lm_head` that is left out.


@pytest.mark.grid(2)
@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantization_leaves_the_head_alone(make_llm, backend, quantization):
    model, folder = judge()
    llm = make_llm(folder, backend=backend, quantization=quantization, dtype="bfloat16")
    found = llm.rewards([STEM])
    assert_close(found, model.score(llm.hidden_states([STEM])).detach(), 1e-5)
    assert 0 < (found - rewards_under(model, [STEM])).abs().max() < 1


def test_no_memory_goes_to_a_head_for_tokens(make_llm):
    model, folder = judge()
    llm = make_llm(folder, backend="torch")
    assert llm.client.checker.spec.parameters == model.num_parameters()
    assert cache_size(folder, "float32", 1).weight_bytes == 4 * model.num_parameters()
    assert all(len(one.weight) < 320 for one in runner_of(llm).model.weights.products.values())


@pytest.mark.slow
@pytest.mark.grid("SEQ_CLS")
@pytest.mark.parametrize("task", ["SEQ_CLS", "TOKEN_CLS", None])
def test_an_adapter_brings_a_head_to_a_base_that_generates(make_llm, tiny_model, tmp_path, task):
    from transformers import AutoModelForTokenClassification as PerToken

    auto = PerToken if task == "TOKEN_CLS" else AutoModelForSequenceClassification
    base = auto.from_pretrained(tiny_model, num_labels=1)
    model = adapted(base, task_type=task, modules_to_save=["score"])
    model.save_pretrained(tmp_path)
    updated = make_llm(auto.from_pretrained(tiny_model, num_labels=1))
    updated.load_weights(tmp_path)
    for llm in make_llm(model), make_llm(tmp_path), updated:
        assert_close(llm.rewards(PROMPTS), rewards_under(model, PROMPTS))
    with pytest.raises(ValueError, match="modules_to_save"):
        updated.load_lora("a", tmp_path)


@pytest.mark.slow
@pytest.mark.grid("llama2")
@pytest.mark.parametrize(("name", "target"), [("llama2", "q_proj"), ("gpt2", "c_attn")])
def test_loras_and_updates(make_llm, name, target):
    plain = classifier(name)
    llm = make_llm(plain)
    with warnings.catch_warnings(action="ignore"):  # Of GPT-2's transposed matrices.
        model = adapted(deepcopy(plain), target_modules=[target])
        on_head = adapted(classifier(name, seed=1), target_modules=[target, "score"])
    llm.load_lora("a", model)
    expected = torch.cat([rewards_under(one, [STEM]) for one in (model, plain)])
    assert_close(llm.rewards([llm.branch(STEM, lora="a"), STEM]), expected)
    with pytest.raises(ValueError, match="score cannot run unmerged"):
        llm.load_lora("b", on_head)
    llm.unload_lora("a")
    llm.load_weights(on_head)
    assert_close(llm.rewards([STEM]), rewards_under(on_head, [STEM]))


def test_what_cannot_run_is_refused_by_name(make_llm, tiny_model):
    class Squashed(LlamaForSequenceClassification):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits.sigmoid()
            return output

    bert, causal, head = classifier("bert"), reference(tiny_model), nn.Linear(48, 5)
    for model, cause in [
        (bert, "BertForSequenceClassification is an encoder"),
        (save(bert), "BertForSequenceClassification is an encoder"),
        (Squashed(judge()[0].config), "head of Squashed is not one linear layer"),
        (with_head(causal, "LlamaForRewardModelWithGating", head), "head of LlamaForRewardModelW"),
        (with_head(causal, "LlamaForTokenClassification", head), r"score.weight has shape \(5,"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_llm(model)
