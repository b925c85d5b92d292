"""Several threads on one LLM; Ctrl-C; and `os.fork`."""

import gc
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from steps import PATIENCE, wait_until
from tiny import check_pool, prompt_of, runner_of

from kvfork import LLM, BeamSearchParams, SamplingParams


def fixed(max_tokens, n=1):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=1, ignore_eos=True)


def posted(llm):
    return len(llm.client._thread.inbox)


@pytest.fixture
def pool(steps):
    with ThreadPoolExecutor(4) as pool:
        yield pool
        steps.release()


def test_threads_share_one_engine(make_llm, steps, pool):
    llm, prompts = make_llm(), [prompt_of(10), prompt_of(30)]
    steps.hold()
    first = pool.submit(llm.generate, prompts[:1], fixed(9, n=3))
    steps.await_held()
    second = pool.submit(llm.generate, prompts[1:], fixed(9, n=3))
    wait_until(lambda: posted(llm))
    steps.release()
    results = first.result(PATIENCE) + second.result(PATIENCE)
    assert steps.batches[2].chunks[:, 0].tolist() == [11] * 3 + [30] * 3
    assert len(steps) == 10
    assert results == llm.generate(prompts, fixed(9, n=3))


def test_a_branch_in_an_extend_reads_and_forks_as_it_was(make_llm, steps, pool):
    llm = make_llm()
    root = llm.branch(prompt_of(20))
    scores = llm.score(root, [[5, 6]])
    steps.hold(after=4)
    extending = pool.submit(llm.extend, root, fixed(9))
    steps.await_held()

    assert (root.token_ids, root.token_logprobs) == (prompt_of(20), [None] * 20)
    kids = root.fork(2)  # None of this waits for the step, which is held.
    kids[1].append([5, 6])
    kids[1].rewind(2)
    other = llm.branch("abc")
    for call in (
        lambda: llm.extend([other, root], fixed(1)),
        lambda: root.append("a"),
        lambda: root.append_messages([{"role": "user", "content": "a"}]),
        lambda: root.rewind(1),
    ):
        with pytest.raises(ValueError, match="being extended"):
            call()
    other.append("d")
    before = posted(llm)
    scoring = pool.submit(llm.score, root, [[5, 6]])
    wait_until(lambda: posted(llm) > before)
    steps.release()

    assert scoring.result(PATIENCE) == scores
    [output] = extending.result(PATIENCE)
    assert root.token_ids == prompt_of(20) + output.token_ids
    assert [output] == llm.extend(llm.branch(prompt_of(20)), fixed(9))
    assert llm.extend(kids[0], fixed(9)) == llm.generate([prompt_of(20)], fixed(9))[0].outputs


def test_freeing_a_branch_ends_its_part_of_an_extend(make_llm, steps, pool):
    llm = make_llm()
    whole = llm.extend(llm.branch(prompt_of(20)).fork(2), fixed(9))
    kids = llm.branch(prompt_of(20)).fork(2)
    steps.hold(after=3)
    extending = pool.submit(llm.extend, kids, fixed(9))
    steps.await_held()
    kids[0].free()
    steps.release()
    aborted, finished = extending.result(PATIENCE)
    assert (aborted.finish_reason, aborted.token_ids) == ("abort", whole[0].token_ids[:4])
    assert finished == whole[1]
    kids[1].free()
    assert llm.stats().blocks_used == 0


def test_closing_fails_the_calls_in_progress(make_llm, steps, pool):
    llm = make_llm()
    steps.hold()
    generating = pool.submit(llm.generate, "abc", fixed(9))
    steps.await_held()
    closing = pool.submit(llm.close)
    wait_until(lambda: posted(llm))
    steps.release()
    closing.result(PATIENCE)
    with pytest.raises(ValueError, match="closed"):
        generating.result(PATIENCE)


def test_an_llm_that_is_dropped_gives_back_its_thread_and_its_model(tiny_model):
    threads, llm = set(threading.enumerate()), LLM(tiny_model, num_blocks=8)
    kids, runner = llm.branch("abc").fork(2), weakref.ref(runner_of(llm))
    llm.extend(kids, fixed(3))
    del llm, kids
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert runner() is None


def test_a_stream_runs_only_as_far_as_it_is_read(make_llm):
    llm = make_llm()
    stream = llm.stream(prompt_of(5), fixed(400))
    for _ in range(3):
        next(stream)
    assert not llm.client.ask(lambda engine: engine.wanted)
    assert llm.stats().tokens_computed <= 5 + 3


CALLS = {
    "generate": lambda llm, _: llm.generate([prompt_of(20), prompt_of(9)], fixed(3, n=2)),
    "stream": lambda llm, _: list(llm.stream(prompt_of(9), fixed(2))),
    "beams": lambda llm, _: llm.beam_search([[5]], BeamSearchParams(max_tokens=2)),
    "extend": lambda llm, kids: llm.extend(kids, fixed(3)),
    "score": lambda llm, kids: llm.score(kids, [[5, 6]]),
    "fork": lambda llm, kids: kids[0].fork(2),
    "append": lambda _, kids: kids[0].append([5]),
    "rewind": lambda _, kids: kids[0].rewind(2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
@pytest.mark.grid("stream", "extend", "fork", "append", "rewind")
def test_ctrl_c_at_any_line_undoes_the_call(make_llm, name):
    llm, left = make_llm(num_blocks=8), 0

    def interrupt(frame, event, _):
        nonlocal left
        if "kvfork" not in frame.f_globals.get("__name__", ""):
            return None
        left -= event == "line"
        if left == 0 and event == "line":
            raise KeyboardInterrupt
        return interrupt

    def aftermath(kids):
        return llm.extend([*kids, *kids[0].fork()], fixed(2)), [kid.token_ids for kid in kids]

    expected = aftermath(llm.branch(prompt_of(20)).fork(2))
    with ThreadPoolExecutor(1) as other:
        for line in count(1):
            kids, left, tracer = llm.branch(prompt_of(20)).fork(2), line, sys.gettrace()
            sys.settrace(interrupt)
            try:
                CALLS[name](llm, kids)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            assert other.submit(aftermath, kids).result(PATIENCE) == expected
            for kid in kids:
                kid.free()
            assert llm.stats().blocks_used == 0
            check_pool(llm)
    assert line > 20
    assert left > 0, "an interrupt was swallowed"


def test_ctrl_c_withdraws_new_weights_that_wait_for_a_step(make_llm, steps, pool):
    llm = make_llm()
    expected = llm.generate("abc", fixed(5))
    llm.stats()
    steps.hold()
    generating = pool.submit(llm.generate, "abc", fixed(5))
    steps.await_held()
    main = threading.get_ident()
    pool.submit(lambda: wait_until(lambda: posted(llm)) or signal.pthread_kill(main, signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.load_weights({"model.norm.weight": torch.zeros(48)})
    finally:
        signal.signal(signal.SIGINT, handler)
    steps.release()
    assert generating.result(PATIENCE) == llm.generate("abc", fixed(5)) == expected


def in_a_child(action):
    """What `action` returns or raises there, as text."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, repr(action()).encode())
        except Exception as error:
            os.write(writer, repr(error).encode())
        finally:
            os._exit(0)
    os.close(writer)
    try:
        wait_until(lambda: os.waitpid(child, os.WNOHANG)[0])
    except AssertionError:
        os.kill(child, 9)
        raise
    with os.fdopen(reader) as file:
        return file.read()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_use_an_llm_at_rest_and_is_told_of_a_busy_one(make_llm, steps, pool):
    llm = make_llm()

    def draw():
        return llm.generate("abc", fixed(5))[0].outputs[0].token_ids

    assert repr(draw()) == in_a_child(draw)
    stream = llm.stream("abc", fixed(5))
    next(stream)
    llm.release_cache()
    assert in_a_child(lambda: len(list(stream))) == "4"
    stream.close()
    steps.hold()
    drawing = pool.submit(draw)
    steps.await_held()
    assert "forked while the LLM was running" in in_a_child(draw)
    steps.release()
    assert drawing.result(PATIENCE) == draw()
