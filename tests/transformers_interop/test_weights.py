from copy import deepcopy

import psutil
import pytest
import torch
from architectures import TOLERANCE, build_tiny, fork_error, logprob_error
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from tiny import prompt_of, tiny_tokenizer

from kvfork import LLM, SamplingParams, hf_generate

PARAMS = SamplingParams(n=3, max_tokens=8, seed=0, ignore_eos=True)
NORM = {"llama": "model.norm.weight", "gpt2": "transformer.ln_f.weight"}


@pytest.fixture(params=["llama", "gpt2"])
def kind(request):
    return request.param


def samples(llm):
    return [(o.token_ids, o.token_logprobs) for o in llm.generate(prompt_of(40), PARAMS)[0].outputs]


def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05


def state(model):
    modules = [(name, sorted(vars(m)), m.training) for name, m in model.named_modules()]
    tensors = {name: (t.data_ptr(), t.tolist()) for name, t in model.state_dict().items()}
    return modules, tensors, model.config.to_dict(), model.config._attn_implementation


def test_a_loaded_model_is_copied_and_left_as_it_was(make_llm, backend, kind):
    model = build_tiny(kind).train()
    before, generator = state(model), torch.get_rng_state()
    llm = make_llm(model, tokenizer=tiny_tokenizer(), backend=backend, prefix_cache=False)
    expected = samples(llm)
    assert llm.generate("abc", PARAMS)[0].outputs[0].text
    assert state(model) == before
    assert torch.equal(torch.get_rng_state(), generator)
    assert fork_error(llm, model.eval()) < TOLERANCE
    train(model)
    assert samples(llm) == expected


@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.state_dict(), "named_parameters"])
def test_new_weights_give_the_results_of_a_new_llm(make_llm, backend, kind, form):
    model = build_tiny(kind, tie_word_embeddings=True)
    llm = make_llm(model, backend=backend)
    old, branch = samples(llm), llm.branch(prompt_of(21))
    llm.extend(branch, SamplingParams(max_tokens=4, ignore_eos=True))
    tokens = branch.token_ids
    train(model)
    llm.load_weights(form(model) if callable(form) else model.named_parameters())
    assert (llm.stats().blocks_used, llm.stats().blocks_cached) == (0, 0)
    new = deepcopy(model)
    train(model)  # The engine has a snapshot.
    assert samples(llm) == samples(make_llm(new, backend=backend)) != old
    assert branch.token_ids == tokens
    [output] = llm.extend(branch, SamplingParams(max_tokens=4, ignore_eos=True))
    assert logprob_error(new, branch.token_ids, output.token_logprobs) < TOLERANCE


def test_some_tensors_alone(make_llm, kind):
    model = build_tiny(kind, tie_word_embeddings=True)
    with torch.inference_mode():
        llm = make_llm(model)
    train(model.lm_head)
    llm.load_weights({"lm_head.weight": model.lm_head.weight})
    assert fork_error(llm, model) < TOLERANCE


def test_bad_weights_change_nothing(make_llm, kind):
    model = build_tiny(kind, tie_word_embeddings=True)
    llm = make_llm(model, prefix_cache=False)
    expected, norm = samples(llm), NORM[kind]
    train(model)
    good = model.state_dict()
    for bad, message in [
        (good | {"model.extra.weight": good[norm]}, "unknown tensor name 'model.extra.weight'"),
        (good | {norm: good[norm][1:]}, "has shape"),
        (good | {norm: good[norm].to(torch.int8)}, "quantised"),
        (good | {norm: good[norm].to("meta")}, "not loaded"),
        (good | {norm: 1.0}, "must be a tensor"),
        (good | {"lm_head.weight": good["lm_head.weight"] + 1}, "are one tensor"),
        (iter([]), "empty"),
        (7, "must be a model"),
        ("/no/folder", "neither a folder"),
        (build_tiny("opt"), "model_type"),
        (build_tiny(kind, tie_word_embeddings=True, num_hidden_layers=3), "layers? 3, not"),
        (torch.nn.Linear(1, 1), "transformers model"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            llm.load_weights(bad)
    assert samples(llm) == expected


def test_an_interrupted_update_is_not_used(make_llm):
    class Interrupting(torch.Tensor):
        def detach(self):
            raise KeyboardInterrupt

    model = build_tiny("llama")
    llm, norm = make_llm(model), model.model.norm.weight.detach().as_subclass(Interrupting)
    with pytest.raises(KeyboardInterrupt):
        llm.load_weights(model.state_dict() | {"model.norm.weight": norm})
    with pytest.raises(ValueError, match="cut short"):
        samples(llm)
    llm.load_weights(model)
    assert fork_error(llm, model) < TOLERANCE


ADAPTERS = {
    "lora": lambda: LoraConfig(target_modules="all-linear"),
    "dora": lambda: LoraConfig(use_dora=True, use_rslora=True, bias="all"),
    "head": lambda: LoraConfig(target_modules=["lm_head"]),
    "embedding": lambda: LoraConfig(target_modules=["embed_tokens", "wte"]),
    "saved": lambda: LoraConfig(modules_to_save=["lm_head", "norm", "ln_f"]),
    "tokens": lambda: LoraConfig(trainable_token_indices=list(range(100))),
    "ia3": lambda: IA3Config(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_peft_adapters(make_llm, kind, adapter):
    model = get_peft_model(build_tiny(kind, tie_word_embeddings=True), ADAPTERS[adapter]()).eval()
    llm = make_llm(model)  # The adapter starts out changing nothing.
    train(model)
    before = state(model)
    llm.load_weights(model)
    assert state(model) == before
    assert fork_error(llm, model) < TOLERANCE
    with model.disable_adapter():
        llm.load_weights(model)
        assert fork_error(llm, model) < TOLERANCE


def test_merged_and_switched_adapters(make_llm):
    model = get_peft_model(build_tiny("llama"), LoraConfig(init_lora_weights=False))
    model.add_adapter("other", LoraConfig(init_lora_weights=False, target_modules=["up_proj"]))
    model.set_adapter("other")
    assert fork_error(make_llm(model), model) < TOLERANCE
    model.merge_adapter()
    llm = make_llm(model)
    assert fork_error(llm, model) < TOLERANCE
    with pytest.raises(ValueError, match="pass the model itself"):
        llm.load_weights(model.state_dict())


def test_prompt_tuning_is_refused():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = get_peft_model(build_tiny("llama"), config)
    with pytest.raises(ValueError, match="PromptTuning"):
        LLM(model)
    with pytest.raises(ValueError, match="PromptTuning"):
        model.generate(input_ids=torch.tensor([[5]]), max_new_tokens=2, custom_generate=hf_generate)


def test_code_added_to_a_model_is_refused(make_llm):
    model = build_tiny("llama")
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model(torch.tensor([[5]]), output_hidden_states=True)  # These add hooks that change nothing.
    assert fork_error(make_llm(model), model) < TOLERANCE
    hook = model.model.layers[1].register_forward_hook(lambda _, __, out: 2 * out)
    with pytest.raises(ValueError, match=r"layers\.1 has a forward hook"):
        LLM(model)
    hook.remove()
    model.model.norm.forward = lambda x: x
    with pytest.raises(ValueError, match="norm has its forward replaced"):
        LLM(model)


def test_release_cache_gives_memory_back(make_llm, backend):
    model = build_tiny("llama", head_dim=256, num_key_value_heads=4, max_position_embeddings=512)
    llm = make_llm(model, backend=backend, num_blocks=256)
    branches = [llm.branch(prompt_of(400, seed)) for seed in range(6)]
    llm.extend(branches, SamplingParams(max_tokens=2, ignore_eos=True))
    cached, before = 6 * 400 * 2 * 4 * 4 * 256 * 4, psutil.Process().memory_info().rss
    llm.release_cache()
    assert before - psutil.Process().memory_info().rss > 0.8 * cached
    assert (llm.stats().blocks_used, llm.stats().blocks_cached) == (0, 0)
    [output] = llm.extend(branches[0], SamplingParams(max_tokens=4, ignore_eos=True))
    assert logprob_error(model, branches[0].token_ids, output.token_logprobs) < TOLERANCE
    llm.close()
    for call in (llm.release_cache, lambda: llm.load_weights(model)):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.parametrize(
    "wrap", [torch.nn.DataParallel, lambda m: torch.compile(m, backend="eager")]
)
def test_a_trainers_wrapper_is_looked_through(make_llm, wrap):
    model = build_tiny("llama")
    assert fork_error(make_llm(wrap(model)), model) < TOLERANCE
