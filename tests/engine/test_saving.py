import asyncio
import json
import random
from dataclasses import replace

import pytest
import torch
from families import saved
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import check_pool, prompt_of, reference, reference_logprobs, save_tiny

from kvfork import AsyncLLM, SamplingParams, StructuredOutputsParams
from kvfork.client.saving import file as saving

PARAMS = SamplingParams(seed=2, max_tokens=7, ignore_eos=True)
KINDS = pytest.mark.parametrize("name", ["llama2", "mistral", "gemma4", "qwen3_5", "lfm2"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def grow(llm):
    """A tree with idle forks, a rewind, an append and a freed ancestor."""
    root = llm.branch(prompt_of(70))
    kids = root.fork(3)
    llm.extend(kids, replace(PARAMS, max_tokens=19))
    grandchildren = kids[0].fork(3)
    kids[0].free()
    llm.extend(grandchildren[0], PARAMS)
    kids[1].rewind(4)
    kids[2].append([5, 6])
    return [grandchildren[0], root, *kids[1:], *grandchildren[1:]]


def go_on(llm, branches):
    """What follows, and the tokens that it took."""
    before = llm.stats().tokens_computed
    branches = [*branches, *branches[1].fork(2)]
    llm.extend(branches, PARAMS)
    check_pool(llm)
    found = [(one.token_ids, one.token_logprobs, one.completion_text) for one in branches]
    return found, llm.stats().tokens_computed - before


@KINDS
@pytest.mark.parametrize("block_size", [16, 3, 48])
def test_a_loaded_tree_goes_on_with_the_same_bits(make_llm, path, name, block_size):
    first, second = make_llm(saved(name)), make_llm(saved(name), block_size=block_size)
    tree = grow(first)
    first.save(tree, path)
    loaded = second.load(path)
    check_pool(second)
    assert second.stats().tokens_computed == 0
    assert block_size != 16 or second.stats().blocks_used <= first.stats().blocks_used
    assert loaded[1].children == [loaded[0], *loaded[4:], *loaded[2:4]]
    second.save(loaded, again := path.with_name("again"))
    third = make_llm(saved(name), block_size=5, prefix_cache=False)
    expected = go_on(first, tree)
    assert expected[1] == 8 * 7
    assert go_on(second, loaded) == go_on(third, third.load(again)) == expected


@KINDS
@pytest.mark.parametrize("count", [1, 3, 9, 30])
def test_a_loaded_branch_rewinds_exactly(make_llm, path, name, count):
    first, second = make_llm(saved(name), block_size=2), make_llm(saved(name), block_size=32)
    first.save(first.branch(prompt := prompt_of(90)), path)
    [branch] = second.load(path)
    branch.rewind(count)
    [output] = second.extend(branch, PARAMS)
    expected = reference_logprobs(saved(name), prompt[:-count], output.token_ids)
    assert output.token_logprobs == pytest.approx(expected, abs=1e-3)


@KINDS
@pytest.mark.parametrize("options", [{"num_blocks": 8}, {"share": False}], ids=str)
def test_what_the_pool_has_no_room_for_is_computed_again(make_llm, path, name, options):
    first, second = make_llm(saved(name)), make_llm(saved(name), **options)
    first.save(tree := grow(first), path)
    assert go_on(second, second.load(path))[0] == go_on(first, tree)[0]


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_the_torch_backend_saves_its_cache_too(make_llm, path, name):
    first, second = (make_llm(saved(name), backend="torch", block_size=size) for size in (16, 7))
    first.save(tree := grow(first), path)
    (ours, tokens), (expected, _) = go_on(second, second.load(path)), go_on(first, tree)
    assert tokens == 8 * 7
    assert ours[0][1][70:] == pytest.approx(expected[0][1][70:], abs=1e-4)


@pytest.mark.parametrize("options", [{"backend": "torch"}, {"dtype": "bfloat16"}], ids=str)
def test_at_another_precision_the_tokens_load_and_are_computed_once(make_llm, path, options):
    first, second = make_llm(), make_llm(prefix_cache=False, **options)
    first.save(tree := grow(first), path)
    loaded = second.load(path)
    assert [one.token_logprobs for one in loaded] == [one.token_logprobs for one in tree]
    assert second.stats().blocks_used == 0
    assert 70 < go_on(second, loaded)[1] <= 70 + 3 * 19 + 7 + 2 + 8 * 7


def test_what_forks_share_is_written_once(make_llm, path):
    llm = make_llm(saved("qwen3_5"))
    llm.save(root := llm.branch(prompt_of(400)), path)
    alone = load_file(path)
    llm.save(root.fork(100), path)
    for name in ("full", "state", "token_ids"):
        assert load_file(path)[name].shape == alone[name].shape
    other = make_llm(saved("qwen3_5"))
    kids = other.load(path)
    assert (len(kids), other.stats().states_used, other.stats().blocks_used) == (100, 1, 25)


def test_a_chat_its_tools_and_its_constraint_go_on(make_llm, path):
    def add(a: int):
        """Adds.

        Args:
            a: A number.
        """

    def finish(llm, branch):
        llm.extend(branch, replace(PARAMS, max_tokens=30, ignore_eos=False))
        text = branch.completion_text
        branch.rewind(2)
        llm.extend(branch, replace(PARAMS, ignore_eos=False))
        branch.append_messages([{"role": "user", "content": "and?"}])
        return text, branch.token_ids

    first, second = make_llm(), make_llm()
    branch = first.branch([{"role": "user", "content": "abc"}], tools=[add])
    branch.constrain(StructuredOutputsParams(regex="x[0-9]{9}y"))
    first.extend(branch, replace(PARAMS, max_tokens=3, ignore_eos=False))
    first.save(branch, path)
    [loaded] = second.load(path)
    with pytest.raises(ValueError, match="forbids"):
        loaded.append("z")
    assert (found := finish(second, loaded)) == finish(first, branch)
    assert found[0].endswith("y")


@pytest.mark.parametrize("name", ["llama2", "lfm2"])
def test_a_branch_in_an_extend_is_saved_as_it_was_before(make_llm, path, name):
    async def main():
        llm = make_llm(saved(name), kind=AsyncLLM)
        branch = llm.branch(prompt_of(20))
        growing = asyncio.create_task(llm.extend(branch, replace(PARAMS, max_tokens=300)))
        await asyncio.sleep(0)
        await llm.save(branch, path)
        [loaded] = await llm.load(path)
        return (await growing)[0], (await llm.extend(loaded, PARAMS))[0]

    whole, start = asyncio.run(main())
    assert start.token_logprobs == whole.token_logprobs[:7]


def test_other_weights_are_refused(make_llm, tiny_model, tmp_path, path):
    llm = make_llm()
    llm.save(llm.branch("abc"), path)
    assert make_llm(reference(tiny_model), tokenizer=tiny_model).load(path)[0].text == "abc"
    name, tensor = list(reference(tiny_model).state_dict().items())[3]
    changed = tensor.clone()
    changed[5, 5] += 1e-3
    for other in (changed, tensor.flip(0)):
        llm.load_weights({name: other})
        with pytest.raises(ValueError, match="other weights"):
            llm.load(path)
    llm.load_weights({name: tensor})
    assert llm.load(path)[0].text == "abc"
    with pytest.raises(ValueError, match="other weights"):
        make_llm(save_tiny(tmp_path / "other", num_hidden_layers=1)).load(path)


def rewrite(path, change, **metadata):
    """With a checksum that matches."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | metadata
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata | {"checksum": saving._checksum(tensors, metadata)})


def set_in_tree(*keys, value):
    def change(tensors):
        part = tree = json.loads(tensors["tree"].numpy().tobytes())
        for key in keys[:-1]:
            part = part[key]
        part[keys[-1]] = value
        tensors["tree"] = torch.tensor(list(json.dumps(tree).encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors["blocks"][1, 0].fill_(99),
        lambda tensors: tensors["blocks"][0, 1].fill_(2**30),
        lambda tensors: tensors["ends"][0, 0].fill_(-1),
        lambda tensors: tensors["ends"][0, 1].fill_(500),
        lambda tensors: tensors["ends"][0, 2].fill_(99),
        lambda tensors: tensors["token_ids"][3].fill_(10**6),
        lambda tensors: tensors.update(full=tensors["full"][1:].clone()),
        lambda tensors: tensors.update(full=tensors["full"][:, 4:].clone()),
        lambda tensors: tensors.update(ends=tensors["ends"][1:].clone()),
        lambda tensors: tensors.update(logprobs=tensors["logprobs"][:2].clone()),
        lambda tensors: tensors.pop("state"),
        lambda tensors: tensors.pop("tree"),
        set_in_tree("branches", 0, "run", value=-1),
        set_in_tree("branches", 0, "length", value=10**9),
        set_in_tree("branches", 0, "path", value="00"),
        set_in_tree("runs", 0, "parent", value=0),
        set_in_tree("places", 1, value=[7, 0]),
        set_in_tree("chats", value=None),
    ],
)
def test_indices_that_point_outside_are_refused(make_llm, path, change):
    llm = make_llm(saved("lfm2"))
    llm.save(tree := grow(llm), path)
    rewrite(path, change)
    before = llm.stats()
    with pytest.raises(ValueError, match="cannot load"):
        llm.load(path)
    assert llm.stats() == before
    assert len(llm.client.forest.nodes) == len(tree)


def test_a_file_that_is_cut_off_damaged_or_newer_is_refused(make_llm, tiny_model, path):
    llm = make_llm()
    llm.save(grow(llm), path)
    whole, rng = path.read_bytes(), random.Random(0)
    for length in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut off"):
            llm.load(path)
    for at in rng.sample(range(4000, len(whole)), 20):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            llm.load(path)
    path.write_bytes(whole)
    rewrite(path, len, format_version="3")
    with pytest.raises(ValueError, match=r"format_version is '3'.*upgrade"):
        llm.load(path)
    with pytest.raises(ValueError, match="no file of branches"):
        llm.load(f"{tiny_model}/model.safetensors")
    with pytest.raises(FileNotFoundError):
        llm.load(path.with_name("none"))
    assert llm.stats().blocks_used == 0


def test_a_save_that_fails_leaves_the_old_file_whole(make_llm, path, monkeypatch):
    llm = make_llm()
    llm.save([], path)
    whole = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        llm.save(llm.branch("abc"), path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        llm.save(llm.branch("abc"), path / "none" / "file")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], whole)
    assert llm.load(path) == []
