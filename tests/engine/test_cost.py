"""Cost follows what is distinct. Work is counted in lines of Python, tokens and bytes."""

import io
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from copy import deepcopy
from itertools import count

import numpy as np
import pytest
from families import CASES, saved
from steps import wait_until
from tiny import BOS, VOCAB, assert_exact, prompt_of, save_tiny

from kvfork import BeamSearchParams, SamplingParams
from kvfork.engine.jobs import beam
from kvfork.sampling.sample import Sample, SampleGroup
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tokens import Tokens


def fixed(max_tokens, **more):
    return SamplingParams(max_tokens=max_tokens, seed=1, ignore_eos=True, **more)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return save_tiny(folder, max_position_embeddings=40_000, num_hidden_layers=1, vocab_size=2000)


def lines_of(llm, action):
    """Those that kvfork runs for `action`, on this thread and on the engine's."""
    lines = {}

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(("kvfork", "tqdm")):
            return None
        lines[threading.get_ident()] = lines.get(threading.get_ident(), 0) + 1
        return trace

    tracer = sys.gettrace()
    llm.client.ask(lambda _: sys.settrace(trace))
    sys.settrace(trace)
    try:
        action()
    finally:
        llm.client.ask(lambda _: sys.settrace(None))
        sys.settrace(tracer)
    return sum(lines.values())


def calls_a_token(llm, prompt):
    calls = count()

    def profile(_, event, __):
        if event in ("call", "c_call"):
            next(calls)

    llm.client.ask(lambda _: sys.setprofile(profile))
    sys.setprofile(profile)
    try:
        llm.generate([prompt], fixed(128, n=128))
    finally:
        sys.setprofile(None)
        llm.client.ask(lambda _: sys.setprofile(None))
    return next(calls) / 128 / 128


@contextmanager
def at_most(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


def chain(llm, depth):
    branches = [llm.branch(prompt_of(20))]
    for _ in range(depth):
        branches += branches[-1].fork()
        branches[-1].append(prompt_of(8))
    return branches


@pytest.mark.parametrize(
    "params", [{}, {"repetition_penalty": 1.3, "presence_penalty": 1}], ids=str
)
def test_forks_and_steps_cost_the_same_after_any_prefix(make_llm, long_model, params):
    def cost(length):
        llm = make_llm(long_model)
        root = llm.branch(prompt_of(length))
        llm.extend(root, fixed(2, **params))

        def search():
            kids = root.fork(8)
            llm.extend(kids, fixed(20, **params))
            llm.score(kids, [[5, 6]])
            kids[0].rewind(25)

        return lines_of(llm, search)

    assert cost(8192) < 1.02 * cost(1024)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", [20, 4000])
@pytest.mark.parametrize("name", ["llama2", "gemma3", "lfm2"])
@pytest.mark.grid(4)
def test_a_row_that_only_decodes_costs_at_most_six_calls_a_token(
    make_llm, tmp_path, name, length, overlap
):
    kind, settings = CASES[name]
    model = save_tiny(tmp_path, kind, **deepcopy(settings) | {"max_position_embeddings": 4200})
    assert calls_a_token(make_llm(model, overlap=overlap, num_blocks=4096), prompt_of(length)) <= 6


@pytest.mark.parametrize("name", ["llama2", "gemma3", "lfm2"])
def test_nor_does_one_that_is_offered_no_draft_or_good_ones(make_llm, monkeypatch, name):
    llm = make_llm(saved(name), speculate=True, num_blocks=40_000, max_batch_tokens=2048)
    with monkeypatch.context() as patch:
        patch.setattr(llm.client.ask(lambda engine: engine.drafter), "_depth", 0)
        assert calls_a_token(llm, prompt_of(20)) <= 6
    assert calls_a_token(llm, prompt_of(20)) <= 6
    assert llm.stats().tokens_accepted > 100 * 128


def test_forks_and_steps_cost_the_same_at_any_depth(make_llm, long_model):
    def cost(depth):
        llm = make_llm(long_model)
        branches = chain(llm, depth)
        llm.extend(branches[-1], fixed(2))
        return lines_of(llm, lambda: llm.extend(branches[-1].fork(8), fixed(20)))

    assert cost(400) < 1.02 * cost(20)


def test_a_chain_that_has_not_run_costs_in_proportion_to_its_tokens(make_llm, long_model, steps):
    def cost(depth):
        llm, before = make_llm(long_model), len(steps)
        lines = lines_of(llm, lambda: llm.extend(chain(llm, depth), fixed(2)))
        assert llm.stats().tokens_computed <= 20 + depth * (8 + 2) + 2
        assert len(steps) - before <= 5 + depth * (8 + 2) / 512
        return lines

    assert cost(400) < 4.4 * cost(100)


def test_rewinds_in_a_chain_that_has_not_run_cost_the_same_at_any_depth(make_llm, long_model):
    def cost(depth):
        llm = make_llm(long_model)
        branches = chain(llm, depth)
        return lines_of(llm, lambda: branches[-1].fork()[0].rewind(3))

    assert cost(400) < 1.2 * cost(20)


def test_an_extend_of_several_trees_in_a_tight_pool_does_one_tree_at_a_time(make_llm):
    llm, branches = make_llm(num_blocks=64), []
    for tree in range(12):
        trunk = llm.branch(prompt_of(300, tree))
        for depth in range(8):
            trunk, leaf = trunk.fork(2)
            trunk.append(prompt_of(5, depth))
            branches.append(leaf)
    llm.extend(branches, fixed(4))
    assert llm.stats().tokens_computed < 1.2 * 12 * (300 + 8 * (5 + 4))


@pytest.mark.slow
def test_waves_of_forks_that_have_not_run_cost_in_proportion(make_llm):
    def cost(n):
        llm = make_llm(num_blocks=64)
        return lines_of(llm, lambda: llm.extend(llm.branch(prompt_of(300)).fork(n), fixed(4)))

    assert cost(1000) < 4.4 * cost(250)


@pytest.mark.parametrize("make", [lambda _, root: root.fork(), lambda llm, _: llm.branch([5])])
def test_dropped_branches_do_not_pile_up(make_llm, make):
    llm = make_llm()
    root = llm.branch([5])
    for _ in range(500):
        make(llm, root)
        wait_until(lambda: len(llm.client.forest.nodes) < 100)


def test_a_long_chain_takes_little_memory(make_llm, long_model):
    llm = make_llm(long_model)
    with at_most(5):
        branches = chain(llm, 2000)
        llm.stats()
    assert branches[-1].token_ids == prompt_of(20) + prompt_of(8) * 2000


@pytest.mark.parametrize("length", [32_000, 6000])
def test_many_forks_of_a_long_prompt_take_little_memory(make_llm, long_model, length):
    llm = make_llm(long_model, num_blocks=2100)
    root = llm.branch(prompt_of(length))
    if length < 10_000:  # With a block table too.
        llm.extend(root, fixed(1))
    with at_most(8):
        kids = root.fork(4096)
        llm.stats()
    assert kids[-1].token_ids == root.token_ids


@pytest.mark.slow
def test_a_beam_costs_the_same_at_any_width(make_llm, long_model, monkeypatch):
    listed, accept = [], beam.BeamJob.accept

    def counting(self, sequence, sampled):
        listed.append(len(sampled[0][2]))
        return accept(self, sequence, sampled)

    def cost(width):
        listed.clear()
        llm, params = make_llm(long_model), BeamSearchParams(beam_width=width, max_tokens=8)
        return np.array([lines_of(llm, lambda: llm.beam_search([[5]], params)), sum(listed)])

    monkeypatch.setattr(beam.BeamJob, "accept", counting)
    assert (cost(1000) < 13 * cost(100)).all()


@pytest.mark.parametrize("options", [{}, {"num_blocks": 12, "block_size": 2}], ids=str)
def test_beams_that_list_too_few_tokens_run_again(make_llm, tiny_model, monkeypatch, options):
    params = BeamSearchParams(beam_width=24, max_tokens=9, stop_token_ids=list(range(10, 16)))
    whole, short = make_llm(**options), make_llm(**options)
    [expected] = whole.beam_search([prompt_of(13)], params)
    monkeypatch.setattr(beam, "_LEAST_LISTED", 1)
    monkeypatch.setattr(beam, "_SPREAD", 0)
    [result] = short.beam_search([prompt_of(13)], params)
    assert result.outputs == expected.outputs
    assert short.stats().tokens_computed > whole.stats().tokens_computed
    assert_exact(tiny_model, result)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_beams_in_a_tight_pool_compute_little_twice(make_llm, prefix_cache):
    prompts = [prompt_of(200, seed) for seed in range(24)]
    params = BeamSearchParams(beam_width=4, max_tokens=32, ignore_eos=True)
    roomy = make_llm()
    expected = roomy.beam_search(prompts, params)
    least = roomy.stats()
    tight = make_llm(num_blocks=least.peak_blocks_used // 4, prefix_cache=prefix_cache)
    results = tight.beam_search(prompts, params)
    assert [result.outputs for result in results] == [result.outputs for result in expected]
    assert tight.stats().tokens_computed <= 1.2 * least.tokens_computed


@pytest.mark.parametrize(
    ("text", "stop"),
    [("x", ["x" * 1023 + chr(200 + i) for i in range(64)]), ("\ufffd", []), (b"\x80", [])],
    ids=["stop strings", "replacement characters", "bad bytes"],
)
@pytest.mark.slow
def test_text_costs_in_proportion_to_its_length(make_llm, long_model, monkeypatch, text, stop):
    llm, decoded, decode = make_llm(long_model), [], Tokenizer.decode
    monkeypatch.setattr(
        Tokenizer, "decode", lambda *a, **k: decoded.append(len(a[1])) or decode(*a, **k)
    )
    unit = llm.tokenizer.encode("\u0100" if text == b"\x80" else text, add_special_tokens=False)
    unit = unit[-1:] if text == b"\x80" else unit

    def cost(count):
        tokens, pieces = unit * count, []
        resolved = llm.client.limits.resolve(fixed(1, stop=stop))
        sample = Sample(SampleGroup(resolved, Tokens([BOS]), len(tokens), streamed=True), b"", 0)

        def stream():
            for token in tokens:
                sample.accept((token, 0.0, {}, []))
                pieces.append(sample.delta().text)

        decoded.clear()
        work = np.array([lines_of(llm, stream), sum(decoded)])
        assert "".join(pieces) == llm.tokenizer.decode(tokens)
        assert work[0] < 400 * len(tokens)
        return work

    assert (cost(2000) < 4.2 * cost(500)).all()


@pytest.mark.slow
def test_a_progress_bar_costs_little(make_llm, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    llm, prompts = make_llm(max_batch_tokens=4), [[5 + i % (VOCAB - 5)] for i in range(2000)]
    shown, hidden = (
        lines_of(llm, lambda: llm.generate(prompts, fixed(1), progress=progress))  # noqa: B023
        for progress in (True, False)
    )
    assert "/2000" in sys.stderr.getvalue()
    assert shown < 1.05 * hidden
