from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from by_hand import batch_from, run
from decoder_cases import expected_states
from tiny import prompt_of, reference, reference_logits, save_tiny

from kvfork.backends.runner import CPU_LOGIT_ROWS
from kvfork.loading.loader import LoadOptions, load
from kvfork.sampling.metadata import SamplingMetadata

TOKENS = prompt_of(200)
BATCH = batch_from(TOKENS, [(0, 200, 200)], [range(13)])


@pytest.fixture(scope="module")
def fallback_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gemma"), "gemma", head_dim=12)


@pytest.fixture(params=["tiny_model", "fallback_model"])
def model(request):
    return request.getfixturevalue(request.param)


def runner_of(model, backend, threads=None, dtype="auto"):
    return load(model, LoadOptions(dtype, "cpu", backend, threads, 16, None, 13)).engine.runner


def test_logits_are_those_of_the_rows_asked_for(model, backend):
    runner, rows = runner_of(model, backend), [3, 4, 66, 67, 130, 199]
    found = run(runner, BATCH, [SamplingMetadata(row=150)], logits=rows)[1]["logits"]
    run(runner, BATCH, logits=[0, 1, 2])  # It must not overwrite the earlier ones.
    expected = reference_logits(model, TOKENS[:1], [*TOKENS[1:], 0])[rows]
    torch.testing.assert_close(torch.stack(found), expected, atol=1e-3, rtol=0)


def test_states_are_those_of_the_rows_asked_for(model, backend):
    runner, rows = runner_of(model, backend), [3, 4, 130, 199]
    found = run(runner, BATCH, [SamplingMetadata()], hidden=rows)[1]["hidden"]
    run(runner, replace(BATCH, tokens=BATCH.tokens[::-1].copy()))
    expected = expected_states(reference(model), TOKENS)[rows]
    torch.testing.assert_close(torch.stack(found), expected, atol=1e-4, rtol=0)


def test_draws_and_logits_are_made_a_few_rows_at_a_time(tiny_model, backend):
    runner, asked = runner_of(tiny_model, backend, dtype="bfloat16"), []
    logits = runner.model.logits
    runner.model.logits = lambda first, count: asked.append(count) or logits(first, count)
    metadata = [SamplingMetadata(row=row) for row in range(200)]
    tokens, read = run(runner, BATCH, metadata, logits=list(range(200)))
    found = torch.stack(read["logits"])
    assert asked == ([CPU_LOGIT_ROWS] * 3 + [200 % CPU_LOGIT_ROWS]) * 2
    assert found.dtype == torch.float32
    assert tokens == found.argmax(1).tolist()


@pytest.mark.parametrize(
    ("model", "backend"),
    [("tiny_model", "torch"), ("fallback_model", "torch"), ("fallback_model", "native")],
    indirect=["model"],
)
def test_another_thread_runs_with_the_threads_asked_for(request, model, backend):
    before, seen = torch.get_num_threads(), []
    request.addfinalizer(lambda: torch.set_num_threads(before))

    def noting(method):
        def noted(*arguments):
            seen.append((torch.get_num_threads(), torch.is_inference_mode_enabled()))
            return method(*arguments)

        return noted

    def step():
        torch.set_num_threads(3)  # A thread that has used PyTorch has a count of its own.
        run(runner, BATCH, logits=[0])

    runner = runner_of(model, backend, threads=1)
    runner.model.forward = noting(runner.model.forward)
    runner.model.logits = noting(runner.model.logits)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(step).result()
    assert seen == [(1, True)] * 2
