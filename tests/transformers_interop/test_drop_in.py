"""The oracle is the same `generate` call without the drop-in, on the same seed."""

from types import SimpleNamespace

import pytest
import torch
from architectures import build_tiny
from peft import LoraConfig, get_peft_model
from tiny import prompt_of, tiny_tokenizer
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    StopStringCriteria,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvfork import hf_generate
from kvfork.backends.runner import Runner
from kvfork.compat.transformers.warpers import narrow_early

PROMPTS = [prompt_of(37), prompt_of(5), prompt_of(37)]
INPUTS = {
    "input_ids": torch.tensor([[0] * (37 - len(p)) + p for p in PROMPTS]),
    "attention_mask": torch.tensor([[0] * (37 - len(p)) + [1] * len(p) for p in PROMPTS]),
}
SAMPLE = {"do_sample": True, "num_return_sequences": 4}
BEAMS = {"num_beams": 3, "num_return_sequences": 2}
ENDS = {"eos_token_id": list(range(1, 30))}
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
CALLS = {
    "greedy": {},
    "sample": SAMPLE | {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    "ends": SAMPLE | ENDS | {"min_new_tokens": 2, "max_new_tokens": 60},
    "details": SAMPLE | ENDS | DETAILS | {"top_p": 0.8},
    "config": SAMPLE | {"no_repeat_ngram_size": 1, "typical_p": 0.5, "repetition_penalty": 1.3},
    "beams": BEAMS | ENDS | DETAILS | {"length_penalty": 2.0, "early_stopping": "never"},
    "sampled beams": BEAMS | {"do_sample": True},
    "many rows": SAMPLE | {"num_return_sequences": 30, "max_new_tokens": 4},
    "no cache": {"use_cache": False},
    "chunks": {"prefill_chunk_size": 16},
    "own processor": SAMPLE | {
        "logits_processor": [lambda ids, scores: scores.scatter(1, ids[:, -3:], 9.0)],
        "stopping_criteria": [lambda ids, scores: ids[:, -1] == ids[:, -2]],
    },
}  # fmt: skip


@pytest.fixture(params=["llama", "gpt2"])
def model(request):
    return build_tiny(request.param)


def assert_same(model, inputs=INPUTS, ours=None, **options):
    results = []
    for more in ({}, {"custom_generate": hf_generate, **(ours or {})}):
        torch.manual_seed(0)
        results.append(model.generate(**inputs, **{"max_new_tokens": 12} | options, **more))
    expected, actual = results
    assert type(actual) is type(expected)
    if not isinstance(expected, torch.Tensor):
        expected = {k: v for k, v in expected.items() if k not in ("cache", "past_key_values")}
        actual = dict(actual)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    return actual


@pytest.mark.parametrize("name", CALLS)
def test_it_returns_what_transformers_returns(model, name):
    assert_same(model, **CALLS[name])


def test_the_models_generation_config_and_no_mask(model):
    model.generation_config.update(do_sample=True, top_k=3, suppress_tokens=list(range(100)))
    tokens = assert_same(model, {"inputs": torch.tensor([[7]])})
    assert tokens[0, 1:].min() >= 100
    assert not tokens.is_inference()  # Or a trainer could not take gradients through them.


@pytest.mark.parametrize("options", [SAMPLE, BEAMS])
def test_a_pool_for_one_sequence_on_each_backend(backend, options):
    assert_same(build_tiny("llama"), ours={"kv_memory": "64KiB", "backend": backend}, **options)


def test_stop_strings_as_a_criterion():
    criteria = [StopStringCriteria(tiny_tokenizer(), ["a", "b", "c"])]
    tokens = assert_same(build_tiny("llama"), **SAMPLE, stopping_criteria=criteria)
    assert (tokens[:, -1] == 0).any()


def test_each_prompt_is_computed_once(monkeypatch):
    counts, run = [], Runner.launch

    def counting(self, step):
        counts.append(len(step.batch.tokens))
        return run(self, step)

    monkeypatch.setattr(Runner, "launch", counting)
    assert_same(build_tiny("llama"), **SAMPLE, max_new_tokens=3)
    assert counts[0] == 37 + 5
    assert max(counts[1:]) <= 12


def test_it_follows_writes_that_leave_no_trace(model):
    before = assert_same(model)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    assert not torch.equal(assert_same(model), before)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft(model):
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    adapted = assert_same(model, **SAMPLE)
    with model.disable_adapter():
        assert not torch.equal(assert_same(model, **SAMPLE), adapted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "penalty_alpha"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0}, "num_beam_groups"),
        ({"dola_layers": "high"}, "dola_layers"),
        ({"past_key_values": DynamicCache()}, "past_key_values"),
        ({"inputs_embeds": torch.zeros(3, 37, 64)}, "inputs_embeds"),
        ({"token_type_ids": torch.ones(3, 37, dtype=torch.long)}, "token_type_ids"),
        ({"position_ids": torch.arange(1, 38).repeat(3, 1)}, "position_ids"),
        ({"attention_mask": INPUTS["attention_mask"].flip(1)}, "padding_side"),
        ({"input_ids": INPUTS["input_ids"] + 300}, "outside the vocabulary"),
        ({"max_new_tokens": 500}, "context holds 256"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_it_cannot_honour_is_named(options, message):
    arguments = INPUTS | {"max_new_tokens": 2} | options
    with pytest.raises(ValueError, match=message):
        build_tiny("gpt2").generate(**arguments, custom_generate=hf_generate)


@pytest.mark.parametrize("top_k", [1, 5, 49, 50, 80])
@pytest.mark.parametrize("levels", [3, 10**6])
def test_the_faster_warper_keeps_the_same_tokens(top_k, levels):
    scores = torch.randint(levels, (6, 50), generator=torch.manual_seed(0)) * (4 / levels)
    scores[0, 3:] = -torch.inf
    plain = LogitsProcessorList([TopKLogitsWarper(top_k), TopPLogitsWarper(0.7)])
    actual, expected = narrow_early(plain)(None, scores), plain(None, scores)
    assert torch.equal(actual.sort().values, expected.sort().values)
    assert levels == 3 or torch.equal(actual, expected)


def test_a_streamer_gets_what_it_gets_without_the_drop_in():
    def streamed(**options):
        streamer = SimpleNamespace(
            put=lambda new: seen.append(new.tolist()), end=lambda: seen.append("end")
        )
        seen.clear()
        model.generate(**INPUTS, max_new_tokens=5, streamer=streamer, **options)
        return list(seen)

    model, seen = build_tiny("llama"), []
    assert streamed(custom_generate=hf_generate) == streamed()
    for refused in {"num_beams": 2}, {"kv_memory": "none"}:
        with pytest.raises(ValueError, match=r"beams|kv_memory"):
            streamed(custom_generate=hf_generate, **refused)
        assert seen[-1] == "end"


def test_the_arguments_that_never_reach_it_do_what_the_docs_say():
    model = build_tiny("llama")
    assert_same(model, ours={"assistant_model": build_tiny("gpt2")})
    with pytest.raises(ValueError, match="tokenizer"):
        assert_same(model, stop_strings="a", tokenizer=tiny_tokenizer())
