"""The whole engine on the Triton backends. Only a graph's capture needs a GPU."""

import subprocess
import sys

import pytest
import torch
from attention_cases import batch_of
from tiny import assert_exact, prompt_of, reference, reference_logprobs, runner_of, save_tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kvfork import SamplingParams
from kvfork.backends.choice import choose_platform
from kvfork.backends.triton import attention_kernels, graphs, interpreter


def params(n, max_tokens=3):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=0, ignore_eos=True)


@pytest.fixture
def replays(monkeypatch):
    """For each recording, a list of its runs."""
    recordings, record = [], graphs.Recorder.record

    def counting(recorder, action):
        runs, replay = [], record(recorder, action)
        recordings.append(runs)
        return lambda: runs.append(replay())

    monkeypatch.setattr(graphs.Recorder, "record", counting)
    return recordings


def test_chunked_prefill_beside_decoding_is_exact(make_llm, tmp_path, device):
    model = save_tiny(
        tmp_path, "qwen3", head_dim=12, attention_bias=True, use_sliding_window=True,
        sliding_window=7, max_window_layers=1,
    )  # fmt: skip
    llm = make_llm(model, backend="triton", device=device, block_size=4, max_batch_tokens=8)
    assert llm.backend == "triton"
    for result in llm.generate([prompt_of(9), prompt_of(10)], [params(2), params(1, 2)]):
        assert_exact(model, result)
    assert llm.stats().cow_copies == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.02)])
def test_16_bit_logprobs(make_llm, tiny_model, device, dtype, tolerance):
    llm, prompt = make_llm(backend="triton", device=device, dtype=dtype), prompt_of(6)
    [found] = llm.logprobs(llm.branch(prompt), [prompt_of(4)])
    assert found == pytest.approx(
        reference_logprobs(tiny_model, prompt, prompt_of(4)), abs=tolerance
    )


def test_padded_steps_are_exact_as_the_batch_shrinks(make_llm, tiny_model, device, replays):
    llm = make_llm(backend="triton-graphs", device=device, block_size=4)
    assert llm.backend == "triton-graphs"
    for result in llm.generate([prompt_of(7), prompt_of(2)], [params(2, 3), params(1, 4)]):
        assert_exact(tiny_model, result)
    assert list(map(len, replays)) == [2, 2]  # Three rows padded to eight; one row, and a guess.


def test_a_step_too_large_for_the_buffers_runs_without(
    make_llm, tiny_model, device, replays, monkeypatch
):
    monkeypatch.setattr(graphs, "PARTIALS_PER_ROW", 0)
    monkeypatch.setattr(graphs, "SPARE_PARTIALS", 3)
    llm = make_llm(backend="triton-graphs", device=device, block_size=4)
    assert_exact(tiny_model, llm.generate([prompt_of(4)], params(2, 2))[0])
    assert not replays


@pytest.fixture
def runner(make_llm, device):
    with torch.inference_mode():
        runner = runner_of(make_llm(backend="triton-graphs", device=device, num_blocks=8))
        runner.backend.cache.zero_()
        yield runner


def decoding(*lengths):
    return batch_of([([i], length - 1, length) for i, length in enumerate(lengths)], 16)


def test_padding_writes_nothing(runner):
    runner.model.forward(decoding(2, 3, 4))
    runner.backend.cache.zero_()
    runner.model.forward(decoding(5, 6))  # The third row's slot is still in the buffer.
    assert runner.backend.cache.abs().sum((0, 1, 3, 4)).nonzero()[:, 0].tolist() == [4, 21]


def test_graphs_follow_a_cache_that_moved_and_new_weights(runner, tiny_model, replays):
    runner.model.forward(decoding(1))
    before, old = runner.model.logits(0, 1), runner.backend.cache
    addresses = [weight.data_ptr() for weight in runner.model._weights.values()]
    runner.backend.release()
    runner.model.load([("model.norm.weight", reference(tiny_model).model.norm.weight * 2)])
    runner.model.forward(decoding(1))
    assert runner.backend.cache is not old
    assert len(replays) == 2
    assert [weight.data_ptr() for weight in runner.model._weights.values()] == addresses
    torch.testing.assert_close(runner.model.logits(0, 1), before * 2)


def storages(tree):
    return {x.untyped_storage().data_ptr() for x in tree_leaves(tree) if torch.is_tensor(x)}


class Trace(TorchDispatchMode):
    """What a capture would freeze: each operation's shapes and numbers, and older addresses."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.alive = [], set(), []

    def note(self, *call):
        def describe(tensor):
            temporary = tensor.untyped_storage().data_ptr() in self.made
            return tensor.shape, None if temporary else tensor.data_ptr()

        self.alive.append(call)  # So that no address is used twice.
        self.calls.append(tree_map_only(torch.Tensor, describe, call))

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        self.note(function, arguments, options)
        result = function(*arguments, **options or {})
        self.alive.append(result)
        self.made |= storages(result) - storages(arguments)
        return result


def test_a_replay_depends_on_nothing_but_what_its_buffers_hold(runner, monkeypatch):
    traces = []

    def record(_, action):
        def traced():
            with Trace() as trace:
                traces.append(trace)
                action()

        return traced

    def launcher(kernel, grid):
        return lambda *arguments, **options: traces[-1].note(id(kernel), grid, arguments, options)

    monkeypatch.setattr(graphs.Recorder, "record", record)
    monkeypatch.setattr(type(attention_kernels.attend), "__getitem__", launcher)
    runner.model.forward(decoding(2, 3))
    runner.model.forward(batch_of([([0, 1, 2 + i], 40, 41) for i in range(6)] * 2, 16))
    runner.model.forward(batch_of([([0, 1, 2 + i], 40, 41) for i in range(6)], 16))
    assert len(traces[0].calls) > 50
    assert traces[0].calls == traces[2].calls != traces[1].calls


def test_triton_is_refused_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr(interpreter, "INTERPRETED", False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        choose_platform("cpu", "triton", None)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ValueError, match=r"kvfork\[triton\]"):
        choose_platform("cpu", "triton", None)


def test_the_other_backends_need_no_triton(tiny_model):
    code = (
        "import sys; sys.modules['triton'] = None; import kvfork;"
        "llm = kvfork.LLM(sys.argv[1], device='cpu', backend='torch', num_blocks=4);"
        "print(len(llm.logprobs(llm.branch([5]), [[6, 7]])[0]))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_model], text=True) == "2\n"


@pytest.mark.parametrize("backend", ["triton", "triton-graphs"])
def test_kv_memory_bounds_the_whole_cache(make_llm, device, backend):
    llm = make_llm(backend=backend, device=device, num_blocks=None, kv_memory="1MiB")
    assert 0 <= 2**20 - runner_of(llm).backend.cache.nbytes < 6144  # One block.


def test_kv_memory_must_have_room_for_the_spare_blocks(make_llm, device):
    with pytest.raises(ValueError, match=r"kv_memory .* keeps 64 spare"):
        make_llm(backend="triton-graphs", device=device, num_blocks=None, kv_memory=64 * 6144)
