"""The whole engine on the Triton backends. Only a graph's capture needs a GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from attention_cases import batch_of
from by_hand import run
from decoder_cases import Line, Tree
from families import saved
from tiny import assert_exact, prompt_of, reference, reference_logprobs, runner_of, save_tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kvfork import SamplingParams
from kvfork.backends.choice import choose_platform
from kvfork.backends.triton import attention_kernels, graphs, interpreter
from kvfork.models.pieces import Piece
from kvfork.sampling.metadata import SamplingMetadata


def params(n, max_tokens=3):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=0, ignore_eos=True)


@pytest.fixture
def replays(monkeypatch):
    """For each recording, a list of its runs."""
    recordings, record = [], graphs.Graphs.capture

    def counting(recorder, action):
        runs, replay = [], record(recorder, action)
        recordings.append(runs)
        return lambda: runs.append(replay())

    monkeypatch.setattr(graphs.Graphs, "capture", counting)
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
    # The layers for 16 rows, the sampler for 8, the layers for 8, and then both for one.
    assert list(map(len, replays)) == [1, 3, 2, 1, 1]


@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_windows_and_states_replay_in_steps_that_mix_prompts_and_decoding(
    make_llm, device, replays, name
):
    options = {"block_size": 4, "max_batch_tokens": 8}
    llm = make_llm(saved(name), backend="triton-graphs", device=device, **options)
    runner_of(llm).backend.cache.fill_(torch.nan)
    for result in llm.generate([prompt_of(3), prompt_of(14)], [params(2, 5), params(1, 2)]):
        assert_exact(saved(name), result)
    assert len(replays[0]) >= 3
    assert sum(map(len, replays)) >= 2 * llm.stats().steps - 2  # Some steps sample nothing.


def test_penalties_top_logprobs_and_entropies_are_in_the_graph(make_llm, device, replays):
    more = {
        "repetition_penalty": 1.5,
        "frequency_penalty": 1,
        "logit_bias": {7: 9},
        "min_tokens": 2,
        "return_entropy": True,
        "min_confidence": 0,
    }
    asked = replace(
        params(2, 5), top_logprobs=3, logprobs_mode="sampling", ignore_eos=False, **more
    )
    llm = make_llm(backend="triton-graphs", device=device)
    [found], [expected] = (one.generate([[5, 6]], asked) for one in (llm, make_llm()))
    for output, other in zip(found.outputs, expected.outputs, strict=True):
        assert output.token_ids == other.token_ids
        assert output.token_entropies == pytest.approx(other.token_entropies, abs=1e-3)
        assert output.confidence == pytest.approx(other.confidence, abs=1e-3)
        for top, others in zip(output.top_logprobs, other.top_logprobs, strict=True):
            assert top == pytest.approx(others, abs=1e-3)
    assert sum(map(len, replays)) == 2 * llm.stats().steps


@pytest.mark.usefixtures("short_spans")
def test_a_step_too_large_for_the_buffers_runs_without(
    make_llm, tiny_model, device, replays, monkeypatch
):
    monkeypatch.setattr(graphs, "PARTIALS_PER_ROW", 0)
    monkeypatch.setattr(graphs, "SPARE_PARTIALS", 0)
    llm = make_llm(backend="triton-graphs", device=device, block_size=4)
    assert_exact(tiny_model, llm.generate([prompt_of(40)], params(8, 2))[0])
    assert sum(map(len, replays)) == 2  # The prompt's step stores no partial.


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
    keys, _ = runner.backend.keys_values(1)
    assert keys.abs().sum((2, 3)).nonzero().tolist() == [[0, 4], [1, 5]]


def test_graphs_follow_a_cache_that_moved_and_new_weights(runner, tiny_model, replays):
    runner.model.forward(decoding(1))
    before, old = runner.model.logits(0, 1), runner.backend.cache
    address = runner.model._norm.gain.data_ptr()
    runner.release()
    runner.model.load([Piece("model.norm.weight", reference(tiny_model).model.norm.weight * 2)])
    runner.model.forward(decoding(1))
    assert runner.backend.cache is not old
    assert len(replays) == 2
    assert runner.model._norm.gain.data_ptr() == address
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
        assert function is not torch.ops.aten._local_scalar_dense.default, "it waits for a value"
        self.note(function, arguments, options)
        result = function(*arguments, **options or {})
        self.alive.append(result)
        self.made |= storages(result) - storages(arguments)
        return result


@pytest.mark.parametrize("name", ["llama2", "gemma4", "gpt_oss", "qwen3_5_moe", "lfm2"])
def test_a_replay_depends_on_nothing_but_what_its_buffers_hold(device, monkeypatch, name):
    traces = []

    def record(_, action):
        def traced():
            with Trace() as trace:
                traces.append(trace)
                action()

        traced()  # As a recording does, and then it is forgotten.
        traces.pop()
        return traced

    def launcher(kernel, grid):
        return lambda *arguments, **options: traces[-1].note(id(kernel), grid, arguments, options)

    monkeypatch.setattr(graphs.Graphs, "capture", record)
    monkeypatch.setattr(type(attention_kernels.attend), "__getitem__", launcher)
    tree = Tree(choose_platform(str(device), "triton-graphs"), name)
    for rows, shared in (2, 0), (12, 10), (6, 10):
        lines = [Line([5] * (4 * shared + 2), [*range(shared), 20 + i]) for i in range(rows)]
        chunks = [(line, len(line.tokens) - 1, 1) for line in lines]
        segments = [(1, i, i) for i in range(rows)]
        if rows == 6:  # A prompt too.
            chunks, segments = [*chunks, (Line([5, 6], [40]), 0, 1)], [*segments, (2, 7, 7)]
        with torch.inference_mode():
            metadata = [
                SamplingMetadata(row=row, top_logprobs=rows % 4 + 1) for row in range(len(chunks))
            ]
            run(tree.runner, tree.batch(chunks, segments), metadata)
    assert len(traces[0].calls) > 50
    for layers_or_sampler in (0, 1):
        few, many, mixed = (trace.calls for trace in traces[layers_or_sampler::2])
        assert few == mixed != many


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
