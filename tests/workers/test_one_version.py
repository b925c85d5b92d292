"""A change reaches all workers as one, and one that starts again takes the present version."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import wraps
from itertools import islice

import pytest
import torch
from checkpoints import rewrite
from loras import with_lora
from near_workers import all_up, busy, computed, kill, remotes
from safetensors.torch import load_file
from steps import wait_until

from kvfork import SamplingParams, StructuredOutputsParams
from kvfork.client.changes import LoadWeights
from kvfork.client.workers.packing import Site
from kvfork.client.workers.worker import Worker

PARAMS = SamplingParams(max_tokens=12, seed=0, ignore_eos=True)


@pytest.fixture
def scaled(tiny_model):
    weights = load_file(f"{tiny_model}/model.safetensors")
    return lambda factor: {name: tensor * factor for name, tensor in weights.items()}


def assert_alike(one, many, **more):
    """Enough prompts that every worker draws some."""
    all_up(many)
    before, params = computed(many), replace(PARAMS, max_tokens=3, **more)
    found, expected = (llm.generate(list("abcdef"), params) for llm in (many, one))
    assert found == expected
    versions = {v for result in found for v in result.outputs[0].token_versions}
    assert versions == {many.weights_version} == {one.weights_version}
    assert all(map(int.__gt__, computed(many), before))


def held_stream(llm, steps, count):
    """A stream whose worker is held after so many tokens, and their deltas."""
    steps.hold(count)
    stream = llm.stream("a", PARAMS)
    deltas = list(islice(stream, count))
    steps.await_held()
    return stream, deltas


def sent_tensors(llm):
    history = llm.client._dispatcher.fleet._history._weights
    return sum(len(one.update.tensors) for one in history if isinstance(one, LoadWeights))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.grid(2)
def test_any_changes_and_deaths(pair, scaled, tiny_model, seed):
    one, many = pair()
    rng, adapters = random.Random(seed), [with_lora(tiny_model, at, r=2) for at in range(2)]
    for _ in range(14):
        weights, adapter = scaled(rng.uniform(0.8, 1.2)), rng.choice(adapters)
        some = dict(rng.sample(sorted(weights.items()), 5))
        changes = rng.choice([
            [("load_weights", weights)],
            [("load_weights", some, rng.randrange(99))],
            [("load_weights", adapter)],
            [("load_lora", "a", adapter)],
            [("load_lora", "a", adapter), ("unload_lora", "a")],
            [("pause",), ("load_weights", some), ("load_weights", weights), ("resume",)],
            [("release",), ("load_weights", weights)],
        ])  # fmt: skip
        for name, *arguments in changes:
            for llm in one, many:
                if name == "release":
                    llm.release_cache(weights=True)
                else:
                    getattr(llm, name)(*arguments)
            if rng.random() < 0.4:
                all_up(many)
                kill(many, *rng.sample(remotes(many), rng.randint(1, 2)))
        assert_alike(one, many, lora="a" if one.client.loras else None)
        assert sent_tensors(many) <= len(weights)


def test_a_peft_model_sends_its_base_once(pair, tiny_model):
    one, many = pair()
    model, shelve, shelved = with_lora(tiny_model), many.client._shelve, []
    many.client._shelve = lambda tensor: shelved.append(tensor) or shelve(tensor)
    for _ in range(2):
        shelved.clear()
        with torch.no_grad():
            next(one for one in model.parameters() if one.requires_grad).add_(0.1)
        one.load_weights(model), many.load_weights(model)
    assert not shelved
    with torch.no_grad():  # The trainer goes on, and a restart must not see that.
        next(one for one in model.parameters() if one.requires_grad).add_(1)
    kill(many, remotes(many)[0])
    assert_alike(one, many)


@pytest.mark.parametrize("running", ["wait", "keep", "recompute", "abort"])
def test_an_update_while_a_streams_worker_dies(pair, scaled, steps, running):
    one, many = pair()
    expected = one.generate("a", PARAMS)[0].outputs[0]
    stream, deltas = held_stream(many, steps, 4)
    [dying], core = busy(many), many.client._dispatcher
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(many.load_weights, scaled(1.1), running=running)
        wait_until(lambda: core.fleet.changing or (running == "wait" and core._held))
        kill(many, dying, stays_down=True)
        steps.release()
        assert loading.result() == 1
    deltas += stream
    versions = [version for delta in deltas for version in delta.token_versions]
    assert versions == {"wait": [0] * 12, "abort": [0] * 4}.get(running, [0] * 4 + [1] * 8)
    assert deltas[-1].finish_reason == ("abort" if running == "abort" else "length")
    if running == "wait":
        assert [delta.token_ids[0] for delta in deltas] == expected.token_ids
    one.load_weights(scaled(1.1))
    assert_alike(one, many)


def test_no_call_starts_before_all_have_the_update(pair, scaled, steps):
    one, many = pair()
    _stream, _ = held_stream(many, steps, 1)  # Dropping it would end it.
    core = many.client._dispatcher
    with ThreadPoolExecutor(2) as pool:
        pool.submit(many.load_weights, scaled(1.1), running="keep")
        wait_until(lambda: core.fleet.changing)
        later = pool.submit(many.generate, list("abcd"), PARAMS)
        wait_until(lambda: core._held)
        assert (many.weights_version, len(busy(many))) == (0, 1)
        steps.release()
    one.load_weights(scaled(1.1))
    assert later.result() == one.generate(list("abcd"), PARAMS)


@pytest.mark.parametrize("dead", [[0], [0, 1]])
def test_workers_die_as_the_update_reaches_them(pair, scaled, dead):
    one, many = pair()
    for remote in (remotes(many)[at] for at in dead):

        def die(commands, remote=remote):
            if any(command.func is Worker.change for command in commands):
                remote.on_send = lambda _: None
                remote.kill()

        remote.on_send = die
    assert many.load_weights(scaled(1.1)) == one.load_weights(scaled(1.1)) == 1
    assert_alike(one, many)


def test_a_worker_that_fails_an_update_starts_again(pair, scaled, monkeypatch, caplog):
    one, many = pair()
    monkeypatch.setattr(remotes(many)[1].client.resident, "load", lambda *_: 1 / 0)
    assert many.load_weights(scaled(1.1)) == one.load_weights(scaled(1.1))
    assert_alike(one, many)
    assert "worker 1 starts again, since it could not take an update" in caplog.text
    with pytest.raises(ValueError, match="no LoRA is loaded as 'a'"):
        many.unload_lora("a")
    assert [one.restarts for one in many.client.workers] == [0, 1]


def test_a_worker_that_finds_other_files_does_not_serve(pair, scaled, tiny_model, tmp_path, caplog):
    one, many = pair(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    expected = one.generate(list("abcd"), PARAMS)
    rewrite(folder, lambda _: scaled(0.9))
    kill(many, remotes(many)[0])
    wait_until(lambda: "files are no longer those" in caplog.text)
    assert many.generate(list("abcd"), PARAMS) == expected
    assert not many.client.workers[0].up
    one.load_weights(scaled(1.1)), many.load_weights(scaled(1.1))
    assert_alike(one, many)


def test_a_pause_holds_all_workers(pair, scaled, steps):
    one, many = pair()
    stream, _ = held_stream(many, steps, 1)
    with ThreadPoolExecutor(2) as pool:
        pausing = pool.submit(many.pause)
        wait_until(lambda: busy(many)[0].client._thread.inbox)
        steps.release()
        pausing.result()
        kill(many, *busy(many))
        all_up(many)
        before, later = len(steps), pool.submit(many.generate, "b", PARAMS)
        with pytest.raises(ValueError, match="paused half way"):
            many.load_weights(scaled(1.1))
        for factor in 1.2, 1.1:
            assert many.load_weights(scaled(factor), running="keep") == 1
        assert [remote.client.paused for remote in remotes(many)] == [True, True]
        assert (many.paused, len(steps)) == (True, before)
        many.resume()
    one.load_weights(scaled(1.1))
    assert later.result() == one.generate("b", PARAMS)
    assert len(list(stream)) == 11


def test_calls_that_a_pause_holds_can_be_aborted(pair):
    _, many = pair()
    many.pause()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(many.generate, ["a", "b"], PARAMS)
        wait_until(lambda: many.client.loads()[0].waiting)
        assert many.client.abort() == 1
        assert [result.outputs[0].finish_reason for result in held.result()] == ["abort"] * 2


def test_a_call_keeps_its_adapter_while_its_grammar_compiles(pair, tiny_model, monkeypatch):
    one, many = pair()
    for llm in one, many:
        llm.load_lora("a", with_lora(tiny_model))
    params = replace(PARAMS, lora="a", structured_outputs=StructuredOutputsParams(regex="[a-z]+"))
    compiling, matcher = threading.Event(), Site.matcher

    def slowly(*arguments):
        compiling.set()
        wait_until(lambda: any(remote.client.loras == {} for remote in remotes(many)))
        return matcher(*arguments)

    monkeypatch.setattr(Site, "matcher", wraps(matcher)(slowly))
    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(many.generate, "a", params)
        wait_until(compiling.is_set)
        many.unload_lora("a")
    assert drawing.result() == one.generate("a", params)


def test_a_restart_knows_that_a_merged_adapter_was_replaced(pair, scaled, tiny_model):
    one, many = pair(with_lora(tiny_model, use_dora=True), tokenizer=tiny_model)
    for llm in one, many:
        llm.load_weights(scaled(1.1))
        llm.load_weights([scaled(1.2).popitem()])
        llm.load_lora("a", with_lora(tiny_model))
    kill(many, remotes(many)[0])
    assert_alike(one, many, lora="a")
