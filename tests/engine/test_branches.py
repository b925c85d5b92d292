import copy

import pytest
from tiny import CONTEXT, END_OF_TURN, EOS, VOCAB, prompt_of, reference_logprobs

from kvfork import SamplingParams
from kvfork.backends.runner import Runner


def grow(tokens, **more):
    return SamplingParams(**{"max_tokens": tokens, "seed": 0, "ignore_eos": True, **more})


def test_a_fork_copies_nothing_and_runs_nothing(make_llm):
    llm = make_llm()
    root = llm.branch(prompt_of(20))
    llm.extend([root], grow(5))
    before, kids = llm.stats(), root.fork(50)
    assert llm.stats() == before
    assert (kids[7].token_ids, kids[7].token_logprobs) == (root.token_ids, root.token_logprobs)


def test_children_are_the_samples_of_n_across_forks(make_llm):
    llm = make_llm()
    root = llm.branch("abc")
    outputs = llm.extend(root.fork(1) + root.fork(3), grow(9))
    assert outputs == llm.generate("abc", grow(9, n=4))[0].outputs


def test_a_rewound_branch_and_a_second_root_draw_afresh(make_llm):
    llm = make_llm()
    one, other = llm.branch("abc"), llm.branch("abc")
    outputs = llm.extend([one, other], grow(9))
    one.rewind(9)
    assert one.token_logprobs == [None] * len(one.token_ids)
    outputs += llm.extend([one], grow(9))
    assert len({tuple(output.token_ids) for output in outputs}) == 3


def test_text_and_stops(make_llm):
    llm = make_llm()
    branch, x = llm.branch("abc"), llm.tokenizer.convert_tokens_to_ids("x")
    branch.append(" x")
    assert (branch.text, branch.completion_text) == ("abc x", " x")
    [output] = llm.extend([branch], grow(9, logit_bias={x: 100}, stop="xx"))
    assert (output.text, output.token_ids, branch.text) == ("", [x, x], "abc xxx")
    assert branch.token_logprobs == [None] * 5 + output.token_logprobs
    assert not branch.finished


@pytest.mark.parametrize("revive", [lambda b: b.append("a"), lambda b: b.rewind(1)])
def test_a_finished_branch_extends_to_nothing(make_llm, revive):
    llm = make_llm()
    branch = llm.branch("abc")
    llm.extend([branch], grow(9, ignore_eos=False, logit_bias={EOS: 100}))
    assert branch.finished
    assert branch.fork(1)[0].finished
    [output] = llm.extend([branch], grow(9))
    assert (output.token_ids, output.finish_reason) == ([], "stop")
    revive(branch)
    assert len(llm.extend([branch], grow(9))[0].token_ids) == 9


def test_the_context_ends_a_branch_and_the_batch_goes_on(make_llm):
    llm = make_llm()
    branches = [llm.branch(prompt_of(n)) for n in (CONTEXT - 3, CONTEXT, 5)]
    outputs = llm.extend(branches, grow(9))
    assert [(len(o.token_ids), o.finish_reason) for o in outputs] == [
        (n, "length") for n in (3, 0, 9)
    ]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_tree_computes_each_token_once(make_llm, prefix_cache):
    llm = make_llm(prefix_cache=prefix_cache, max_batch_tokens=64)
    level, tokens, calls = [llm.branch(prompt_of(100))], 100, 0
    for depth in range(4):
        level = [kid for branch in level for kid in branch.fork(2)]
        for number, kid in enumerate(level):
            kid.append(prompt_of(21, number))
        tokens += 21 * len(level)
        if depth % 2:  # Two levels of forks have had no cache until now.
            llm.score(level[:1], [[5]])
            for some in (level[:1], level[1:]):
                llm.extend(some, grow(10))
            tokens, calls = tokens + 10 * len(level), calls + len(level) + 1
    assert abs(llm.stats().tokens_computed - tokens) <= calls


def test_score_and_logprobs_grow_nothing(make_llm, tiny_model, backend):
    llm = make_llm(backend=backend, max_batch_tokens=70)
    branches, options = [llm.branch("abc"), llm.branch(prompt_of(40))], [" yes", prompt_of(150), ""]
    before = [branch.token_ids for branch in branches]
    for _ in range(2):  # The prefix cache must not swallow the tokens to score.
        scores = llm.score(branches, options)
    encoded = [llm.tokenizer.encode(" yes", add_special_tokens=False), options[1], []]
    for prompt, row in zip(before, scores, strict=True):
        expected = [sum(reference_logprobs(tiny_model, prompt, tokens)) for tokens in encoded]
        assert row == pytest.approx(expected, abs=1e-2)
    [logprobs] = llm.logprobs(branches[:1], [" yes"], temperature=2)
    expected = reference_logprobs(tiny_model, before[0], encoded[0], temperature=2)
    assert logprobs == pytest.approx(expected, abs=1e-3)
    assert [branch.token_ids for branch in branches] == before


def test_freeing(make_llm):
    llm = make_llm()
    with llm.branch(prompt_of(40)) as root:
        llm.extend([root], grow(3))
        kids = root.fork(2)
    root.free()
    llm.extend(kids, grow(3))
    for use in (root.fork, lambda: root.text, lambda: root.append("a"), lambda: llm.extend([root])):
        with pytest.raises(ValueError, match="freed"):
            use()
    assert llm.stats().blocks_used == 4
    del kids
    assert llm.stats().blocks_used == 0


def test_errors_leave_every_branch_as_it_was(make_llm):
    llm = make_llm(num_blocks=4)
    one, long, foreign = llm.branch(prompt_of(5)), llm.branch(prompt_of(60)), make_llm().branch("a")
    for call, message in [
        (lambda: llm.extend([one, foreign], grow(3)), "branch 1.*another LLM"),
        (lambda: llm.extend([one, one], grow(3)), "twice"),
        (lambda: llm.extend([one, "text"], grow(3)), "expected a Branch"),
        (lambda: llm.extend([one, long], grow(5)), "branch 1: needs 65.*64"),
        (lambda: llm.extend([one], grow(3, n=2)), "n and best_of must be 1"),
        (lambda: llm.score([one, long], [prompt_of(5)]), "needs 65"),
        (lambda: llm.score([one], "yes"), "must be a list"),
        (lambda: llm.logprobs([one], [[5], [6]]), "2 continuations for 1"),
        (lambda: llm.logprobs([one], [[5]], temperature=0), "temperature"),
        (lambda: one.rewind(5), "cannot rewind 5"),
        (lambda: one.rewind(-1), "count"),
        (lambda: one.fork(0), "n must be"),
        (lambda: one.append([5, VOCAB]), "vocabulary"),
        (lambda: one.append(prompt_of(60)), "needs 65"),
        (lambda: copy.copy(one), "fork it"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert (one.token_ids, long.token_ids) == (prompt_of(5), prompt_of(60))


def test_an_interrupted_extend_leaves_every_branch_as_it_was(make_llm, monkeypatch):
    llm, run, calls = make_llm(), Runner.launch, iter(range(100))
    kids, params = llm.branch(prompt_of(20)).fork(2), [grow(2), grow(9)]

    def failing(*arguments):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Runner, "launch", failing)
    with pytest.raises(KeyboardInterrupt):
        llm.extend(kids, params)
    assert [kid.token_ids for kid in kids] == [prompt_of(20)] * 2
    assert llm.extend(kids, params) == llm.extend(llm.branch(prompt_of(20)).fork(2), params)


@pytest.mark.parametrize("closed", [True, False])
def test_a_chat_holds_the_templates_tokens_and_the_drawn_ones(make_llm, closed):
    llm = make_llm()
    tokenizer, messages = llm.tokenizer, [{"role": "user", "content": "hi"}]
    branch, a = llm.branch(messages), tokenizer.convert_tokens_to_ids("a")

    def whole():
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    for result in ("4", "5"):
        llm.extend([branch], grow(4, logit_bias={a: 100}))  # The tokenizer would merge these.
        if closed:
            llm.extend([branch], grow(1, logit_bias={END_OF_TURN: 100}, ignore_eos=False))
        before, tool = branch.token_ids, {"role": "tool", "content": result}
        branch.append_messages([tool])
        messages += [{"role": "assistant", "content": "aaaa"}, tool]
        assert branch.token_ids[: len(before)] == before
        assert tokenizer.decode(branch.token_ids) == whole()
        assert not branch.finished
    messages.append({"role": "user", "content": "and?"})  # With no reply in between.
    branch.append_messages(messages[-1:])
    assert tokenizer.decode(branch.token_ids) == whole()


def test_the_picture(make_llm):
    llm = make_llm(block_size=4, prefix_cache=False)
    root = llm.branch(prompt_of(9))
    llm.extend([root], grow(2))
    kids = root.fork(2)
    llm.extend(kids[:1], grow(4))
    grandchild = kids[0].fork(1)[0]
    grandchild.append("<b>\x1b")
    lines = str(llm.tree()).splitlines()
    assert [line.split(" tokens)")[0] for line in lines[:4]] == [
        "0 (11", "├─ 0.0 (15", "│  └─ 0.0.0 (19", "└─ 0.1 (11",
    ]  # fmt: skip
    assert lines[0].endswith("[0-1]x4 [2]x2")
    assert lines[1].endswith("[0-1]x4 [3-4]x2")
    assert lines[4].startswith("5 blocks used")
    assert "\x1b" not in lines[2]
    assert "&lt;b&gt;" in llm.tree()._repr_html_()


@pytest.mark.parametrize("rewind", [False, True])
def test_scoring_again_and_again_keeps_no_blocks(make_llm, rewind):
    llm = make_llm(prefix_cache=False)
    branch = llm.branch(prompt_of(20))
    for token in prompt_of(100):
        branch.append([token])
        llm.score([branch], [[5], [6]])
        branch.rewind(int(rewind))
    assert llm.stats().blocks_used <= len(branch.token_ids) // 16 + 3
    assert llm.stats().tokens_computed <= 20 + 100 * 3


def test_a_chat_is_never_left_malformed(make_llm):
    llm, hi = make_llm(), [{"role": "user", "content": "hi"}]
    branch = llm.branch(hi)
    branch.append("Yes")
    replied = len(branch.token_ids)
    branch.append_messages(hi)
    expected = branch.token_ids
    branch.rewind(3)
    with pytest.raises(ValueError, match="rewound into a message"):
        branch.append_messages(hi)
    branch.rewind(len(branch.token_ids) - replied)
    branch.append_messages(hi)
    assert branch.token_ids == expected
