"""What one call asks for, or its functions do, harms no other call."""

import asyncio
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from steps import PATIENCE, wait_until
from tiny import prompt_of, runner_of, save_tiny

from kvfork import AsyncLLM, SamplingParams
from kvfork.engine import callbacks
from kvfork.engine.limits import Limits
from kvfork.sampling.ballot import Ballot, Lead
from kvfork.sampling.sample import Sample

PARAMS = SamplingParams(n=2, max_tokens=6, seed=0, ignore_eos=True)


def test_a_bias_on_every_token_is_held_once_for_all_samples_and_prompts(make_llm, tmp_path):
    llm = make_llm(save_tiny(tmp_path, vocab_size=20_000))
    edits = {"logit_bias": dict.fromkeys(range(20_000), 0.5), "allowed_token_ids": range(19_000)}
    params = replace(PARAMS, n=256, max_tokens=3, min_tokens=2, **edits)
    tracemalloc.start()
    llm.generate([[5], [6]], params)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20  # One copy for each sample would take 40 MB.
    slots = runner_of(llm).slots
    assert (len(slots.biases), len(slots.masks), len(slots.counts)) == (2, 4, 1)


def test_slots_and_rows_are_used_again(make_llm):
    llm, prompts = make_llm(max_num_seqs=4), [[5 + i] for i in range(60)]
    each = [replace(PARAMS, logit_bias={i: 9.0}, repetition_penalty=1.2) for i in range(60)]
    results = llm.generate(prompts, each)
    assert results == [
        llm.generate([one], params)[0] for one, params in zip(prompts, each, strict=True)
    ]
    slots = runner_of(llm).slots
    assert max(len(slots.biases), len(slots.masks), len(slots.counts)) <= 16


def test_parameters_that_prompts_share_are_checked_once(make_llm, monkeypatch):
    llm, checked, resolved = make_llm(), [], Limits.resolve
    monkeypatch.setattr(Limits, "resolve", lambda *given: checked.append(1) or resolved(*given))
    llm.generate([[5], [6], [7]], PARAMS)
    llm.chat([[{"role": "user", "content": "a"}]] * 3, PARAMS)
    llm.extend(llm.branch([5]).fork(3), replace(PARAMS, n=1))
    assert len(checked) == 3


def leave(*_):
    raise SystemExit(3)


@pytest.mark.parametrize("overlap", [False, True])
def test_only_the_call_at_fault_fails(make_llm, monkeypatch, overlap):
    llm, metadata = make_llm(kind=AsyncLLM, overlap=overlap), Sample.metadata

    def faulty(sample, *row):
        return metadata(sample, *row) if sample.resolved.params.seed != 13 else 1 / 0

    monkeypatch.setattr(Sample, "metadata", faulty)
    branch = llm.branch("abc")

    async def main():
        return await asyncio.gather(
            llm.generate("abc", replace(PARAMS, max_tokens=50)),
            llm.generate("abc", replace(PARAMS, seed=10**5000)),
            llm.generate("abc", replace(PARAMS, seed=13)),
            llm.extend(branch, replace(PARAMS, seed=13, n=1)),
            llm.vote("abc", leave, PARAMS),
            llm.generate("abc", replace(PARAMS, logits_processors=[leave])),
            return_exceptions=True,
        )

    innocent, seed, *bugs, vote, processor = asyncio.run(main())
    assert innocent == make_llm().generate("abc", replace(PARAMS, max_tokens=50))
    assert "seed has more than the limit of 4,300 digits" in str(seed)
    assert [type(bug) for bug in bugs] == [ZeroDivisionError] * 2
    assert all("raised SystemExit(3)" in str(error) for error in (vote, processor))
    branch.free()
    assert llm.stats().blocks_used == 0


@pytest.mark.parametrize("kind", ["vote", "processor"])
def test_a_function_that_stalls_holds_up_no_other_call(make_llm, kind):
    llm, entered, released = make_llm(num_blocks=4), threading.Event(), threading.Event()
    threads, long = threading.active_count(), replace(PARAMS, n=1, max_tokens=40)

    def stall(*arguments):
        entered.set()
        assert released.wait(PATIENCE)
        return arguments[-1] if kind == "processor" else "answer"

    def call():
        if kind == "vote":
            return llm.vote([prompt_of(20)], stall, PARAMS)[0].result.outputs
        return llm.generate([prompt_of(20)], replace(PARAMS, logits_processors=[stall]))[0].outputs

    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(call)
        assert entered.wait(PATIENCE)
        try:
            for prompt in prompt_of(5), prompt_of(24):  # The second needs the whole pool.
                assert len(llm.generate([prompt], long)[0].outputs[0].token_ids) == 40
        finally:
            released.set()
        assert stalled.result(PATIENCE) == llm.generate([prompt_of(20)], PARAMS)[0].outputs
    wait_until(lambda: threading.active_count() <= threads)


def test_rows_do_not_pile_up_for_a_slow_processor_and_its_call_does_not_preempt_itself(
    make_llm, monkeypatch
):
    monkeypatch.setattr(callbacks, "STALL_SECONDS", 0)
    llm, released, prompts = (
        make_llm(max_num_seqs=4),
        threading.Event(),
        [[5 + i] for i in range(99)],
    )
    params = replace(PARAMS, logits_processors=[lambda _, row: released.wait(PATIENCE) and row])
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(llm.generate, prompts, params)
        wait_until(lambda: llm.stats().steps)
        computed = max(llm.stats().tokens_computed for _ in range(50))
        released.set()
        assert results.result(PATIENCE) == llm.generate(prompts, PARAMS)
    assert computed <= 3 * 4
    assert llm.stats().preemptions == 0


def test_a_step_that_cannot_be_launched_spares_the_calls_of_the_one_before(make_llm, steps):
    llm = make_llm(overlap=True, max_num_seqs=1)
    short = replace(PARAMS, n=1, max_tokens=2)
    steps.hold(after=1)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(llm.generate, [[5]], short)
        steps.await_held()
        second = pool.submit(llm.generate, [[6]], short)
        wait_until(lambda: llm.client._thread.inbox)
        steps.advance()  # The first call's last step is in flight, and the second's is held.
        steps.failures.append(MemoryError())
        steps.release()
        assert isinstance(second.exception(PATIENCE), MemoryError)
        assert first.result(PATIENCE)[0].outputs == llm.generate([[5]], short)[0].outputs


def test_a_tied_vote_costs_in_proportion_to_its_samples(monkeypatch):
    terms, widened = [], Lead.widened
    monkeypatch.setattr(Lead, "widened", lambda lead: terms.append(1) or widened(lead))
    ballot = Ballot(8000, 0.95)
    while not ballot.closed:
        for _ in range(ballot.next_round()):
            ballot.add(ballot.cast % 2)
    assert (ballot.cast, ballot.confidence) == (8000, 0.5)
    assert len(terms) < 8000


def test_rows_that_fill_their_seats_leave_a_prompt_the_rest_of_the_step(make_llm, steps):
    llm = make_llm(max_batch_tokens=48, max_num_seqs=8)
    llm.generate([[5], prompt_of(200)], [replace(PARAMS, n=64), replace(PARAMS, n=1)])
    assert max(len(batch.chunks) for batch in steps.batches) == 8
    assert sum(batch.chunks[:, 1].max() > 1 for batch in steps.batches[:6]) == 5
    assert llm.stats().steps == len(steps)
