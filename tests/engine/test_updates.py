"""`load_weights` beside other calls, and from sources that a trainer has."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import assert_runs_as
from families import saved
from safetensors.torch import load_file
from steps import wait_until
from tiny import prompt_of, reference, reference_logprobs, save_tiny
from transformers import AutoModelForCausalLM

from kvfork import AsyncLLM, SamplingParams
from kvfork.client.changes import LoadWeights
from kvfork.client.update import UpdateCall
from kvfork.engine.call import CallCancelledError

PARAMS = SamplingParams(n=2, seed=0, max_tokens=12, ignore_eos=True)
PROMPT, TOKENS = prompt_of(9), prompt_of(60)


def doubled(folder):
    return {name: 2 * one for name, one in reference(folder).state_dict().items()}


def through_one_buffer(tensors):
    buffer = torch.empty(max(one.numel() for one in tensors.values()))
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


class Lazy(Mapping):
    def __init__(self, tensors):
        self.tensors, self.buffer = tensors, torch.empty(1 << 16)

    def __getitem__(self, name):
        tensor = self.tensors[name]
        return self.buffer[: tensor.numel()].view_as(tensor).copy_(tensor)

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors)


@pytest.mark.parametrize("source", [through_one_buffer, Lazy])
def test_each_tensor_has_the_value_that_it_came_with(make_llm, tiny_model, source):
    llm, right = make_llm(), reference(tiny_model).state_dict()
    with pytest.raises(ValueError, match="unknown tensor name 'x'"):
        llm.load_weights(source(doubled(tiny_model) | {"x": torch.ones(3)}))
    assert_runs_as(llm, reference(tiny_model))
    llm.load_weights(doubled(tiny_model))
    llm.load_weights(source(right))
    assert_runs_as(llm, reference(tiny_model))


def submitted(llm, pool, *call):
    """While a step is held: start a call, and wait until it is in the engine's inbox."""
    inbox = llm.client._thread.inbox
    before, future = len(inbox), pool.submit(*call)
    wait_until(lambda: len(inbox) > before)
    return future


def test_calls_that_have_begun_end_on_the_old_weights_and_later_ones_wait(
    make_llm, tiny_model, steps, tmp_path
):
    llm, old, new = make_llm(max_batch_tokens=8), make_llm(), make_llm()
    new.load_weights(doubled(tiny_model))
    expected = [
        (one.logprobs(PROMPT, [TOKENS]), one.generate([PROMPT], PARAMS)[0].outputs)
        for one in (old, new)
    ]
    branch, path = llm.branch(prompt_of(90)), tmp_path / "tree"
    steps.hold(2)
    with ThreadPoolExecutor(8) as pool:
        scored = pool.submit(llm.logprobs, PROMPT, [TOKENS])
        steps.await_held()
        drawn = submitted(llm, pool, llm.generate, [PROMPT], PARAMS)
        saving = submitted(llm, pool, llm.save, branch, path)
        update = submitted(llm, pool, llm.load_weights, doubled(tiny_model))
        later = submitted(llm, pool, llm.generate, [PROMPT], PARAMS)
        steps.advance(2)
        assert not update.done()
        steps.release()
    assert (scored.result(), drawn.result()[0].outputs) == expected[0]
    assert (llm.logprobs(PROMPT, [TOKENS]), later.result()[0].outputs) == expected[1]
    assert (saving.result(), update.result()) == (None, 1)
    assert old.load(path)[0].token_ids == branch.token_ids


def test_a_stream_that_nobody_reads_does_not_hold_an_update_up(make_llm, tiny_model):
    llm = make_llm()
    expected = llm.generate([PROMPT], PARAMS)[0].outputs[0].token_logprobs
    stream = llm.stream(PROMPT, PARAMS)
    deltas = [next(stream)]
    llm.load_weights(doubled(tiny_model))
    assert [p for d in (*deltas, *stream) if not d.index for p in d.token_logprobs] == expected

    async def main():
        other = make_llm(kind=AsyncLLM)
        task = asyncio.create_task(other.generate([PROMPT], PARAMS))
        await asyncio.sleep(0)
        other.load_weights(doubled(tiny_model))
        return (await task)[0].outputs[0].token_logprobs

    assert asyncio.run(main()) == expected


@pytest.mark.parametrize("closing", [False, True])
def test_an_update_that_is_given_up_while_it_waits_changes_nothing(
    make_llm, tiny_model, steps, closing
):
    llm = make_llm()
    update = UpdateCall(
        LoadWeights("wait", llm.client.checked(doubled(tiny_model)), None), llm.client.apply
    )
    steps.hold()
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(llm.generate, [PROMPT], PARAMS)
        steps.await_held()
        llm.client.submit(update, len)
        later = submitted(llm, pool, llm.generate, [PROMPT], PARAMS)
        steps.advance()
        submitted(llm, pool, *((llm.close,) if closing else (llm.client.cancel, update)))
        steps.release()
    assert isinstance(update.error, ValueError if closing else CallCancelledError)
    if closing:
        assert "closed" in str(later.exception())
    else:
        assert later.result()[0].outputs == first.result()[0].outputs


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "phimoe"])
def test_experts_one_by_one_in_any_number_of_calls(make_llm, backend, tmp_path, kind):
    folder = save_tiny(tmp_path, kind, num_local_experts=3) if kind == "phimoe" else saved(kind)
    llm, tensors = make_llm(folder, backend=backend), load_file(f"{folder}/model.safetensors")
    name = next(name for name in tensors if ".experts.1." in name)
    llm.save(llm.branch(PROMPT), tmp_path / "tree")
    llm.load_weights(doubled(folder))
    for item in tensors.items():
        llm.load_weights([item])
    assert_runs_as(llm, reference(folder))
    assert llm.load(tmp_path / "tree")[0].token_ids == PROMPT
    for bad, cause in [
        ({name.replace(".experts.1.", ".experts.9."): tensors[name]}, "unknown tensor name"),
        ({name: tensors[name][1:]}, "has shape"),
        (doubled(folder) | {name: tensors[name]}, "is a part of"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.load_weights(bad)


@pytest.mark.parametrize(
    ("kind", "changed"),
    [
        ("granite", {"residual_multiplier": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"rms_norm_eps": 0.1}),
        ("llama", {"hidden_act": "relu"}),
    ],
    ids=str,
)
def test_a_model_with_another_setting_is_refused(make_llm, tmp_path, kind, changed):
    folder, [name] = save_tiny(tmp_path, kind), changed
    llm, other = make_llm(folder), AutoModelForCausalLM.from_pretrained(folder, **changed)
    with pytest.raises(ValueError, match=name):
        llm.load_weights(other)
    llm.save(llm.branch(PROMPT), tmp_path / "tree")
    for dtype in ("auto", "bfloat16"):
        with pytest.raises(ValueError, match=name):
            make_llm(other, dtype=dtype).load(tmp_path / "tree")
    same = AutoModelForCausalLM.from_pretrained(folder, use_cache=False, pad_token_id=0)
    llm.load_weights(same)
    assert make_llm(same).load(tmp_path / "tree")[0].token_ids == PROMPT


@pytest.mark.slow
def test_a_young_adapter_that_must_be_merged_is_not_rounded_away(make_llm, tmp_path):
    from peft import LoraConfig, get_peft_model

    folder = save_tiny(tmp_path / "base", dtype=torch.bfloat16)
    base = AutoModelForCausalLM.from_pretrained(folder)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", use_dora=True))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 1e-3)
    model.save_pretrained(tmp_path / "lora")
    engines = make_llm(model), make_llm(tmp_path / "lora")
    with pytest.raises(ValueError, match="dtype='float32'"):
        make_llm(folder).load_weights(model)
    make_llm(folder, dtype="bfloat16").load_weights(model)
    engines += (make_llm(folder, dtype="float32"),)
    engines[-1].load_weights(tmp_path / "lora")
    without = reference_logprobs(folder, PROMPT, TOKENS)
    for llm in engines:
        assert llm.logprobs(PROMPT, [TOKENS])[0] != pytest.approx(without, abs=2e-3)
        assert_runs_as(llm, model.float())
