"""Weights and adapters that change while samples run."""

import asyncio
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import product

import psutil
import pytest
import torch
from any_drafts import AnyDrafts
from checkpoints import assert_runs_as
from families import saved
from loras import routes_under
from mixed_work import some_params
from safetensors.torch import load_file
from steps import wait_until
from tiny import check_pool, prompt_of, reference, reference_logprobs, runner_of, save_tiny
from transformers import DynamicCache

from kvfork import LLM, AsyncLLM, BeamSearchParams, SamplingParams
from kvfork.backends.cpu.decoder import NativeDecoder
from kvfork.models.lora import Factors

PARAMS = SamplingParams(n=2, seed=0, max_tokens=12, ignore_eos=True)
PROMPT = prompt_of(37)
KINDS = 3  # Of weights. Version v has those of v % KINDS.


@cache
def weights(folder, version):
    scale = 1 + version % KINDS / 10
    return {name: scale * one for name, one in reference(folder).state_dict().items()}


@cache
def adapter(folder, seed):
    generator, found = torch.Generator().manual_seed(seed), {}
    for name, one in weights(folder, 0).items():
        if name.endswith(("v_proj.weight", "out_proj.weight")):
            shapes = (2, one.shape[1]), (len(one), 2)
            found[name] = Factors(*(torch.randn(s, generator=generator) for s in shapes), 0.05)
    return found


def half_way(llm, steps, pool, call, change, after=4):
    """Start a call, and make a change after some of its steps. Returns both futures."""
    steps.hold(after - 1)
    running = pool.submit(call)
    steps.await_held()
    changing = pool.submit(change)
    wait_until(lambda: llm.client._thread.inbox)
    steps.release()
    return running, changing


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def test_versions(make_llm, tiny_model):
    llm, new = make_llm(), weights(tiny_model, 1)
    assert llm.weights_version == 0
    [first] = llm.generate([PROMPT], PARAMS)
    assert [llm.load_weights(new), llm.load_weights(new, 7), llm.load_weights(new)] == [1, 7, 8]
    llm.pause()
    for item in weights(tiny_model, 0).items():
        llm.load_weights([item])
        llm.pause()
    llm.resume()
    [result] = llm.generate([PROMPT], PARAMS)
    assert result == first
    assert [one.outputs[0].token_versions for one in (first, result)] == [[0] * 12, [9] * 12]
    [beams] = llm.beam_search([PROMPT], BeamSearchParams(max_tokens=2, ignore_eos=True))
    assert beams.outputs[0].token_versions == [9, 9]
    for bad in {"version": -1}, {"version": "1"}, {"running": "drain"}:
        with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
            llm.load_weights(new, **bad)
    assert llm.weights_version == 9


@pytest.mark.parametrize("overlap", [False, True])
def test_keep_goes_on_from_the_old_cache(make_llm, tiny_model, steps, pool, overlap):
    llm, new = make_llm(overlap=overlap), weights(tiny_model, 1)
    drawn, _ = half_way(
        llm, steps, pool, lambda: llm.generate([PROMPT], PARAMS),
        lambda: llm.load_weights(new, running="keep"),
    )  # fmt: skip
    old = reference(tiny_model)
    (model := type(old)(old.config).eval()).load_state_dict(new)
    for output in drawn.result()[0].outputs:
        assert output.token_versions == [0] * 4 + [1] * 8
        tokens, past = output.token_ids, DynamicCache()
        with torch.no_grad():
            logits = [
                one(torch.tensor([some]), past_key_values=past).logits[0]
                for one, some in ((old, PROMPT + tokens[:3]), (model, tokens[3:-1]))
            ]
        expected = torch.cat(logits)[-12:].log_softmax(1)[range(12), tokens].tolist()
        assert output.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert llm.stats().tokens_computed == len(PROMPT) + 2 * 11
    llm.generate([PROMPT], PARAMS)
    assert not llm.stats().prefix_hit_tokens


def test_abort_keeps_what_was_drawn(make_llm, tiny_model, steps, pool):
    llm = make_llm(max_batch_tokens=40)
    [whole] = llm.generate([PROMPT], PARAMS)
    abort = partial(llm.load_weights, weights(tiny_model, 0), running="abort")
    each = [PARAMS, PARAMS, replace(PARAMS, best_of=3)]
    three = partial(llm.generate, [PROMPT, prompt_of(400), [6]], each)
    begun, *others = half_way(llm, steps, pool, three, abort)[0].result()
    for output, longer in zip(begun.outputs, whole.outputs, strict=True):
        assert (output.finish_reason, output.token_ids) == ("abort", longer.token_ids[:4])
    for result in others:  # One is half way through its prompt, and one waits.
        assert [(o.finish_reason, o.token_ids) for o in result.outputs] == [("abort", [])] * 2

    deltas = half_way(llm, steps, pool, lambda: list(llm.stream(PROMPT, PARAMS)), abort)[0].result()
    assert [delta.finish_reason for delta in deltas] == [None] * 8 + ["abort"] * 2
    assert "".join(delta.text for delta in deltas if not delta.index) == begun.outputs[0].text

    branch, one = llm.branch(PROMPT), replace(PARAMS, n=1)
    [straight] = llm.extend(llm.branch(PROMPT), one)
    half_way(llm, steps, pool, lambda: llm.extend(branch, one), abort)[0].result()
    llm.extend(branch, replace(one, max_tokens=8))
    assert branch.token_ids == PROMPT + straight.token_ids


def test_a_pause(make_llm, tiny_model, steps, pool):
    llm, new = make_llm(), weights(tiny_model, 1)
    drawn, pause = half_way(llm, steps, pool, lambda: llm.generate([PROMPT], PARAMS), llm.pause)
    pause.result()
    later = pool.submit(llm.logprobs, PROMPT, [[5]])
    wait_until(lambda: len(llm.client.ask(lambda engine: engine.all_calls)) == 2)
    for waiting in (lambda: llm.load_weights(new), lambda: llm.pause("wait")):
        with pytest.raises(ValueError, match="paused half way"):
            waiting()
    llm.release_cache(weights=True)
    for item in new.items():
        llm.load_weights([item], running="recompute")
    assert (llm.paused, len(steps), drawn.done(), later.done()) == (True, 4, False, False)
    llm.resume()
    assert drawn.result()[0].outputs[0].token_versions == [0] * 4 + [1] * 8
    assert later.result() == llm.logprobs(PROMPT, [[5]])


def test_closing_ends_paused_calls(make_llm, pool):
    llm = make_llm()
    llm.pause()
    drawn = pool.submit(llm.generate, [PROMPT], PARAMS)
    wait_until(lambda: llm.client.ask(lambda engine: engine.all_calls))
    llm.close()
    assert "closed" in str(drawn.exception())


@pytest.mark.parametrize("running", ["keep", "recompute", "abort"])
def test_a_score_is_of_one_version(make_llm, tiny_model, steps, pool, running):
    llm, tokens = make_llm(max_batch_tokens=8), prompt_of(30)
    scored, update = half_way(
        llm, steps, pool, lambda: llm.logprobs(PROMPT, [tokens]),
        lambda: llm.load_weights(weights(tiny_model, 1), running=running),
    )  # fmt: skip
    expected = reference_logprobs(tiny_model, PROMPT, tokens)
    assert (scored.result(), update.result()) == ([pytest.approx(expected, abs=1e-3)], 1)


def test_calls_end_on_the_adapter_that_they_began_with(make_llm, tiny_model, steps, pool):
    llm, params = make_llm(), replace(PARAMS, lora="a")
    llm.load_lora("a", adapter(tiny_model, 1))
    expected = llm.generate([PROMPT], params)

    def change():
        llm.load_lora("a", adapter(tiny_model, 2))
        llm.unload_lora("a")
        llm.load_lora("b", adapter(tiny_model, 2))

    drawn, pause = half_way(llm, steps, pool, lambda: llm.generate([PROMPT], params), llm.pause)
    pause.result()
    change()
    assert llm.client.ask(lambda engine: engine.adapters.retired) == {1}
    llm.resume()
    assert drawn.result() == expected
    assert not llm.client.ask(lambda engine: engine.adapters.retired)


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_the_weights_memory_is_given_back(make_llm, backend, tmp_path, kind):
    def held():
        """PyTorch's memory goes back to `malloc`, which may keep it for the trainer."""
        if not isinstance(model, NativeDecoder):
            tensors = [one.weight for one in model.weights.products.values()] if tuned else []
            tensors += [] if tuned else model._network.module.parameters()
            return sum(one.untyped_storage().nbytes() for one in tensors)
        return psutil.Process().memory_info().rss

    folder = save_tiny(tmp_path, kind, intermediate_size=60_000, num_hidden_layers=1)
    llm, tensors = make_llm(folder, backend=backend), load_file(f"{folder}/model.safetensors")
    model, tuned = runner_of(llm).model, llm.implementation == "tuned"
    expected, before = llm.generate([[5]], PARAMS), held()
    llm.release_cache(weights=True)
    assert before - held() > 0.8 * 3 * 48 * 60_000 * 4
    llm.load_weights(list(tensors.items())[1:])
    with pytest.raises(ValueError, match="weights have been released"):
        llm.generate([[5]], PARAMS)
    llm.load_weights(list(tensors.items())[:1])
    assert llm.generate([[5]], PARAMS) == expected


def test_an_extend_keeps_its_cache_too(make_llm, tiny_model, steps, pool):
    llm = make_llm()
    extend = partial(llm.extend, llm.branch(PROMPT), replace(PARAMS, n=1))
    update = partial(llm.load_weights, weights(tiny_model, 1), running="keep")
    [output] = half_way(llm, steps, pool, extend, update)[0].result()
    assert output.token_versions == [0] * 4 + [1] * 8
    assert llm.stats().tokens_computed == len(PROMPT) + 11


def test_aborted_samples_cast_no_vote(make_llm, tiny_model, steps, pool):
    def update():
        llm.pause("abort")
        llm.load_weights(weights(tiny_model, 1))
        llm.resume()

    llm = make_llm()
    voting = partial(llm.vote, [PROMPT], lambda _: "same", replace(PARAMS, n=20))
    voted, updated = half_way(llm, steps, pool, voting, update)
    updated.result()
    [vote] = voted.result()
    assert (vote.answer, vote.confidence, vote.cut_off) == (None, 0, len(vote.result.outputs))


@pytest.mark.parametrize("running", ["keep", "recompute"])
@pytest.mark.parametrize("after", [2, 7])
def test_routed_experts_are_of_the_weights_that_drew(make_llm, steps, pool, running, after):
    """The update comes within the prompt, or after its third token."""
    folder, params = saved("qwen3_moe"), replace(PARAMS, n=1, return_routed_experts=True)
    llm, old = make_llm(folder, max_batch_tokens=8), reference(folder)
    tensors = {name: -one if "gate.w" in name else one for name, one in weights(folder, 0).items()}
    (new := deepcopy(old)).load_state_dict(tensors)
    extend = partial(llm.extend, branch := llm.branch(PROMPT), params)
    update = partial(llm.load_weights, tensors, running=running)
    [output] = half_way(llm, steps, pool, extend, update, after)[0].result()
    first = routes_under(old if output.token_versions[0] == 0 else new, branch.token_ids)
    assert output.routed_experts[: len(PROMPT) + 2] == first[: len(PROMPT) + 2]
    assert extend()[0].routed_experts == routes_under(new, branch.token_ids)


def test_branches_on_other_adapters_are_not_merged(make_llm, tiny_model):
    outputs = []
    for merge in False, True:
        (llm := make_llm(merge=merge)).load_lora("a", adapter(tiny_model, 1))
        branches = [llm.branch(PROMPT, lora=lora) for lora in (None, "a", "a")]
        outputs.append(llm.extend(branches, replace(PARAMS, n=1, temperature=0)))
    assert outputs[0] == outputs[1]
    assert llm.stats().tokens_merged == 12


def test_a_folder(make_llm, tiny_model, tmp_path):
    llm, folder = make_llm(), save_tiny(tmp_path / "new", shard="20KB", dtype=torch.bfloat16)
    llm.load_weights(tmp_path / "new")
    assert_runs_as(llm, reference(folder))
    with pytest.raises(ValueError, match="num_hidden_layers 1, not 2"):
        llm.load_weights(save_tiny(tmp_path / "short", num_hidden_layers=1))
    assert llm.weights_version == 1


class Oracle:
    """An engine for each kind of weights, which runs one thing at a time and shares nothing."""

    def __init__(self, folder):
        options = {"num_blocks": 256, "threads": 1, "speculate": False, "prefix_cache": False}
        self.engines = [LLM(folder, **options) for _ in range(KINDS)]
        for version, llm in enumerate(self.engines):
            llm.load_weights(weights(folder, version))
            for seed in (1, 2):
                llm.load_lora(str(seed), adapter(folder, seed))

    def logprobs(self, before, tokens, version, lora):
        llm = self.engines[version % KINDS]
        with llm.branch(before, lora=lora) as root:
            return llm.logprobs(root, [tokens])[0]

    def explains(self, before, output, lora, versions):
        drawn = list(zip(output.token_versions, output.token_logprobs, strict=True))
        under = {v: self.logprobs(before, output.token_ids, v, lora) for v in versions}
        return all(under[v][at] == found for at, (v, found) in enumerate(drawn) if v in under)


async def rollouts(llm, seed, drawn, scored):
    """Every prompt begins alike, so each would hit the others' blocks if it could."""

    def note(before, outputs, lora):
        drawn.extend((tokens, one, lora) for tokens, one in zip(before, outputs, strict=False))

    async def sample(rng, lora):
        prompt = PROMPT[: rng.choice([9, 20])] + prompt_of(rng.randint(0, 9))
        params = replace(some_params(rng, rng.randint(1, 4)), lora=lora)
        if rng.random() < 0.3:
            [vote] = await llm.vote([prompt], lambda one: len(one.text) % 2, replace(params, n=7))
            return note([prompt] * 7, vote.result.outputs, lora)
        return note([prompt] * 4, (await llm.generate([prompt], params))[0].outputs, lora)

    async def grow(rng, lora):
        level = llm.branch(PROMPT[:17], lora=lora).fork(3)
        for _ in range(3):
            before, params = [one.token_ids for one in level], some_params(rng, 1)
            growing = asyncio.create_task(llm.extend(level, replace(params, max_tokens=12)))
            await sample(rng, lora)
            fork = level[0].fork()[0]  # Perhaps of one that runs on an old cache.
            scored.append((fork.token_ids, (await llm.logprobs(fork, [PROMPT[:9]]))[0], lora))
            note(before, await growing, lora)
            level = [level[0], *level[1].fork(2)]

    async def task(rng):
        for _ in range(2):
            await rng.choice([sample, grow])(rng, rng.choice([None, "a"]))

    await asyncio.gather(*(task(random.Random(f"{seed} {at}")) for at in range(5)))


# KVFORK_SEEDS runs more of them.
@pytest.mark.parametrize("seed", range(int(os.environ.get("KVFORK_SEEDS", 6))))
@pytest.mark.parametrize("running", ["recompute", "keep", "abort"])
@pytest.mark.grid(6)
def test_updates_every_few_steps(make_llm, monkeypatch, steps, running, seed):
    name = ["llama2", "gemma3", "lfm2"][(seed + seed // 6) % 3]
    AnyDrafts(monkeypatch, seed, most=3)
    folder, rng, done = saved(name), random.Random(seed), threading.Event()
    llm = make_llm(
        folder, AsyncLLM, overlap=seed % 2, merge=seed % 2 == 1, speculate=seed % 4 > 1,
        block_size=4, num_blocks=rng.choice([90, 400]), max_batch_tokens=rng.choice([16, 64]),
    )  # fmt: skip
    llm.load_lora("a", adapter(folder, 1))

    def update():
        version = llm.weights_version + 1
        if rng.random() < 0.3:
            llm.load_lora("a", adapter(folder, rng.choice([1, 2])))
        elif rng.random() < 0.3:
            llm.pause()
            items = list(weights(folder, version).items())
            for some in items[::2], items[1::2]:
                llm.load_weights(some, running=running)
            llm.resume()
        else:
            llm.load_weights(weights(folder, version), running=running)
        check_pool(llm)

    def train():
        with ThreadPoolExecutor(1) as helper:
            while not done.is_set():
                steps.hold(rng.randint(1, 6))
                wait_until(lambda: steps.held or done.is_set())
                updating = helper.submit(update)
                wait_until(lambda: llm.client._thread.inbox or updating.done())  # noqa: B023
                while not updating.done():
                    steps.hold(1)
                    wait_until(lambda: steps.held or updating.done())  # noqa: B023
                updating.result()

    drawn, scored = [], []
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        training.add_done_callback(lambda _: steps.release())
        try:
            asyncio.run(rollouts(llm, seed, drawn, scored))
        finally:
            done.set()
    training.result()

    oracle, loras = Oracle(folder), {None: [None], "a": ["1", "2"]}
    for before, output, lora in drawn:
        versions = output.token_versions
        assert versions == sorted(versions)
        checked = set(versions[:1] if running == "keep" else versions)
        assert any(oracle.explains(before, output, one, checked) for one in loras[lora])
    for before, found, lora in scored:
        each = product(range(KINDS), loras[lora])
        assert found in [oracle.logprobs(before, PROMPT[:9], *one) for one in each]
    mixed = [output for _, output, _ in drawn if len(set(output.token_versions)) > 1]
    aborted = [output for _, output, _ in drawn if output.finish_reason == "abort"]
    assert (bool(mixed), bool(aborted)) == (running != "abort", running == "abort")
    assert not llm.client.ask(lambda engine: engine.adapters.retired)
