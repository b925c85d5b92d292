"""A saved tree opens only as it was written, and only with the model that wrote it."""

import asyncio
import random
import shutil
import stat
import subprocess
import sys
import threading

import pytest
import torch
from checkpoints import configure
from families import saved
from gguf_files import converted
from steps import PATIENCE, wait_until
from tiny import prompt_of, reference, save_tiny

from kvfork import AsyncLLM, SamplingParams, StructuredOutputsParams
from kvfork.client.saving import calls
from kvfork.files.replacement import Replacement
from kvfork.loading.weights.fingerprint import Fingerprint
from kvfork.models.pieces import Piece

PARAMS = SamplingParams(seed=2, max_tokens=4, ignore_eos=True)
KINDS = pytest.mark.parametrize("name", ["llama3", "gemma2", "qwen3_5_moe", "olmo2"])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "trees").mkdir()
    return tmp_path / "trees/tree"


@pytest.fixture
def model(name, tmp_path):
    """A folder that the test may change."""
    if name == "olmo2":
        return save_tiny(tmp_path / "model", name)
    return str(shutil.copytree(saved(name), tmp_path / "model"))


def save(llm, path):
    kids = llm.branch([{"role": "user", "content": "abc"}], cache_salt="a").fork(2)
    kids[1].constrain(StructuredOutputsParams(regex="[0-9]{9}"))
    llm.extend(kids, PARAMS)
    llm.save(kids, path)


def outcome(llm, path):
    """None if it is refused."""
    try:
        branches = llm.load(path)
    except ValueError:
        return None
    return [branch.token_logprobs for branch in branches], llm.extend(branches, PARAMS)


def changes_of(tensor, rng):
    one, swapped = tensor.clone(), tensor.flatten().clone()
    one.view(torch.int32).view(-1)[rng.randrange(one.numel())] ^= 1 << rng.randrange(23)
    a, b = rng.sample(range(len(swapped)), 2)
    swapped[[a, b]] = swapped[[b, a]]
    return one, swapped.view_as(tensor), -tensor, 2 * tensor, tensor.roll(1, -1), tensor.flip(0)


@KINDS
def test_a_change_to_any_one_weight_is_refused(make_llm, model, path):
    llm, rng = make_llm(model, num_blocks=32), random.Random(0)
    save(llm, path)
    expected = outcome(llm, path)
    for name, tensor in reference(model).state_dict().items():
        for other in changes_of(tensor, rng):
            llm.load_weights({name: other})
            assert torch.equal(other, tensor) or outcome(llm, path) is None, name
        llm.load_weights({name: tensor})
    assert outcome(llm, path) == expected is not None


def others(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [value + 1]
        case float():
            return [value * 2 + 0.5]
        case str():
            return ["gelu_new"]
        case list():
            return [value[::-1], value[1:] + value[:1]]
        case dict():
            return [value | {name: new} for name in value for new in others(value[name])]
    return [3]


@KINDS
@pytest.mark.grid("llama3", "olmo2")
def test_a_change_to_any_one_setting_is_refused_or_changes_no_result(make_llm, model, path):
    save(llm := make_llm(model, num_blocks=32), path)
    expected, refused = outcome(llm, path), 0
    for name, value in reference(model).config.to_dict().items():
        # These say how to run the model, and the file serves under any.
        for other in () if name in ("eos_token_id", "dtype") else others(value):
            configure(model, **{name: other})
            try:
                changed = make_llm(model, num_blocks=32, tokenizer=llm.tokenizer)
            except ValueError:
                continue
            found = outcome(changed, path)
            assert found in (None, expected), name
            refused += found is None
        configure(model, **{name: value})
    assert refused >= 3


def test_a_gguf_file_with_another_setting_is_refused(make_llm, tmp_path, path):
    file = converted()
    save(make_llm(file.write(tmp_path / "one.gguf")), path)
    assert outcome(make_llm(tmp_path / "one.gguf", backend="torch"), path)
    file.settings = file.settings | {"llama.rope.freq_base": 77.0}
    with pytest.raises(ValueError, match="freq_base"):
        make_llm(file.write(tmp_path / "other.gguf")).load(path)


@pytest.mark.parametrize("name", ["mistral", "lfm2"])
def test_a_change_to_any_one_byte_is_refused_or_changes_no_result(make_llm, name, path):
    llm, rng = make_llm(saved(name), num_blocks=32), random.Random(0)
    save(llm, path)
    whole, expected = path.read_bytes(), outcome(llm, path)
    header = 8 + int.from_bytes(whole[:8], "little")
    for at in [*range(header), *rng.sample(range(header, len(whole)), 300)]:
        changed = bytearray(whole)
        changed[at] ^= 1 << rng.randrange(8)
        path.write_bytes(changed)
        assert outcome(llm, path) in (None, expected), at
    for at in rng.sample(range(header, len(whole) - 8, 4), 100):  # Sums would miss a swap.
        a, b = whole[at : at + 4], whole[at + 4 : at + 8]
        path.write_bytes(whole[:at] + b + a + whole[at + 8 :])
        assert a == b or outcome(llm, path) is None, at


def test_the_fingerprint_does_not_depend_on_how_weights_are_cut_or_widened():
    def digest(tensor, rows):
        fingerprint = Fingerprint()
        cuts = range(0, len(tensor), rows)
        list(fingerprint.taking(Piece("a", tensor[at : at + rows], at) for at in cuts))
        return fingerprint.digest(), fingerprint.digest_v1()

    narrow = torch.randn(300, 700, generator=torch.manual_seed(0)).bfloat16()
    finer = narrow.float()
    finer[200, 3] += 1e-6
    assert digest(narrow, 300) == digest(narrow, 7) == digest(narrow.float(), 111)
    assert digest(finer, 300) == digest(finer, 7) != digest(narrow, 300)
    assert digest(narrow.view(torch.float16), 300)[0] != digest(narrow, 300)[0]
    # Saved files hold it, so it may never change.
    assert digest(torch.arange(12.0).view(3, 4) / 7, 2)[0] == "b8cb7cdec647b6207063f92eba7b1e55"


def test_a_cancelled_save_has_no_effect_afterwards(make_llm, path, monkeypatch):
    llm, write = make_llm(kind=AsyncLLM), calls.write_file
    writing, going_on = threading.Event(), threading.Event()

    def slow(*arguments):
        monkeypatch.setattr(calls, "write_file", write)
        writing.set()
        assert going_on.wait(PATIENCE)
        write(*arguments)

    async def main():
        task = asyncio.create_task(llm.save(llm.branch("first"), path))
        await asyncio.to_thread(writing.wait, PATIENCE)
        task.cancel()
        await llm.save(llm.branch("second"), path)
        assert len(list(path.parent.iterdir())) == 2  # That of a live writer is not swept.
        going_on.set()

    monkeypatch.setattr(calls, "write_file", slow)
    asyncio.run(main())  # It waits for the thread.
    assert list(path.parent.iterdir()) == [path]
    assert asyncio.run(llm.load(path))[0].text == "second"


def test_a_cancelled_load_leaves_no_branch(make_llm, path, monkeypatch):
    llm, adopt, adopting = make_llm(kind=AsyncLLM), calls.Loading.adopt, threading.Event()

    async def main():
        def slow(*arguments):
            adopting.set()
            wait_until(task.done)
            return adopt(*arguments)

        await llm.save(llm.branch(prompt_of(40)), path)
        monkeypatch.setattr(calls.Loading, "adopt", slow)
        task = asyncio.create_task(llm.load(path))
        await asyncio.to_thread(adopting.wait, PATIENCE)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert (llm.stats().blocks_used, len(llm.client.forest.nodes)) == (0, 0)


KILLED = """
import os, sys
from pathlib import Path
from kvfork.files.replacement import Replacement
new = Replacement(Path(sys.argv[1]))
new.path.write_bytes(b"half")
os._exit(0)
"""


def test_the_next_save_clears_a_killed_one_away_and_keeps_the_mode(make_llm, path):
    llm = make_llm()
    llm.save([], path)
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    subprocess.run([sys.executable, "-c", KILLED, path], check=True)
    assert len(list(path.parent.iterdir())) == 3
    for mode in (0o644, 0o600, 0o664):
        path.chmod(mode)
        llm.save([], path)
        assert stat.S_IMODE(path.stat().st_mode) == mode
    with Replacement(path) as new:
        new.path.write_text("never committed")
    assert (sorted(path.parent.iterdir()), llm.load(path)) == ([plain, path], [])
