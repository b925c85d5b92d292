"""A constraint belongs to a branch as its tokens do."""

import asyncio
import random
import re

import pytest
from tiny import EOS

from kvfork import AsyncLLM, SamplingParams
from kvfork import StructuredOutputsParams as Grammar
from kvfork.branch import nodes_of
from kvfork.structured.matcher import Matcher

CODE = Grammar(regex=r"[0-9]{3}-[x-z]{3}")
GO = SamplingParams(seed=0, max_tokens=20)


def fits(branch):
    return re.fullmatch(CODE.regex, branch.completion_text)


def matcher_of(llm, branch):
    return nodes_of(llm.client, branch)[0].state.matcher


def constrained(llm, grammar=CODE, prompt="abc"):
    branch = llm.branch(prompt)
    branch.constrain(grammar)
    return branch


def test_forks_inherit_it_where_it_stands_and_copy_nothing(make_llm):
    llm = make_llm()
    root = constrained(llm)
    llm.extend(root, SamplingParams(max_tokens=2))
    kids = root.fork(1000)
    assert {matcher_of(llm, kid) for kid in kids} == {matcher_of(llm, root)}
    kids[0].constrain(None)
    kids[0].append("free")
    outputs = llm.extend(kids[1:9], GO)
    assert all(map(fits, kids[1:9]))
    assert {output.finish_reason for output in outputs} == {"stop"}
    assert len({output.text for output in outputs}) > 1


def test_forks_draw_what_generate_does(make_llm):
    llm = make_llm()
    [result] = llm.generate("abc", SamplingParams(n=4, seed=0, structured_outputs=CODE))
    assert llm.extend(constrained(llm).fork(4), GO) == result.outputs


def test_it_ends_with_its_grammar_and_a_rewind_brings_it_back(make_llm):
    llm = make_llm()
    branch = constrained(llm)
    llm.extend(branch, GO)
    assert not branch.finished
    assert len(llm.extend(branch, SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3
    branch.constrain(Grammar(choice=["!"]))
    branch.rewind(5)
    llm.extend(branch, GO)
    assert fits(branch)
    branch.rewind(7)
    with pytest.raises(ValueError, match="forbids"):
        branch.append("?")
    branch.rewind(1)
    branch.append("??")


def test_a_forbidden_append_changes_nothing(make_llm):
    llm = make_llm()
    branch, twin = constrained(llm), constrained(llm)
    for bad in ("12x", [EOS], "1234"):
        with pytest.raises(ValueError, match="forbids"):
            branch.append(bad)
    with pytest.raises(ValueError, match="not complete"):
        branch.append_messages([{"role": "user", "content": "so?"}])
    with pytest.raises(ValueError, match="has a constraint"):
        llm.extend(branch, SamplingParams(structured_outputs=CODE))
    assert llm.extend(branch, GO) == llm.extend(twin, GO)


def test_a_grammar_that_may_go_on_ends_with_eos_or_with_its_turn(make_llm):
    llm = make_llm()
    drawn, given, turn = constrained(llm, Grammar(regex="[0-9]+")).fork(3)
    llm.extend(drawn, SamplingParams(logit_bias={EOS: 100}))
    assert drawn.finished
    given.append("1")
    given.append([EOS])
    turn.append("1")
    turn.append_messages([{"role": "user", "content": "so?"}])
    for branch in (drawn, given, turn):
        branch.append("xy")
        branch.rewind(1)
        assert matcher_of(llm, branch) is None
    drawn.rewind(2)
    with pytest.raises(ValueError, match="forbids"):
        drawn.append("x")


def test_stops_pause_it(make_llm):
    llm = make_llm()
    dash = llm.tokenizer.convert_tokens_to_ids("-")
    for stop in ({"stop": "-"}, {"stop_token_ids": [dash]}):
        branch = constrained(llm)
        assert re.fullmatch(r"\d{3}", llm.extend(branch, SamplingParams(**stop))[0].text)
        llm.extend(branch, GO)
        assert fits(branch)


def test_any_mix_of_changes_ends_in_the_grammar(make_llm):
    llm, rng = make_llm(num_blocks=4), random.Random(0)
    branches = [constrained(llm)]
    for seed in range(150):
        [branch] = rng.choice(branches).fork()
        done, move = branch.completion_text, rng.random()
        if move < 0.3 or len(done) == 7:
            branch.rewind(rng.randint(0, len(done)))
        elif move < 0.6:
            branch.append("123-xyz"[len(done) : rng.randint(len(done), 7)])
        else:
            llm.extend(branch, SamplingParams(seed=seed, max_tokens=rng.randint(1, 4)))
        branches.append(branch)
    llm.extend([branch for branch in branches if len(branch.completion_text) < 7], GO)
    assert all(map(fits, branches))


def test_a_cancelled_extend_leaves_it_as_it_was(make_llm):
    llm = make_llm(kind=AsyncLLM)
    long = Grammar(regex=r"[0-9]{3}-[x-z]{400}")

    async def main():
        loop = asyncio.get_running_loop()

        def tell(tokens, logits):
            if len(tokens) == 5:
                asyncio.run_coroutine_threadsafe(cancel(), loop).result()
            return logits

        async def cancel():
            with pytest.raises(ValueError, match="being extended"):
                branch.constrain(None)
            task.cancel()

        branch, twin = constrained(llm, long), constrained(llm, long)
        task = asyncio.create_task(llm.extend(branch, SamplingParams(logits_processors=[tell])))
        await asyncio.wait([task])
        assert task.cancelled()
        assert await llm.extend(branch, GO) == await llm.extend(twin, GO)

    asyncio.run(main())


@pytest.mark.parametrize("appending", [True, False])
def test_rewinds_follow_few_tokens_again(make_llm, monkeypatch, appending):
    llm, followed, follow = make_llm(), [], Matcher.follow
    branch, digits = llm.branch("x"), llm.tokenizer.encode("12", add_special_tokens=False)
    branch.constrain(Grammar(regex="([0-9]{2})*!"))

    def counting(self, tokens):
        followed.append(len(tokens))
        return follow(self, tokens)

    monkeypatch.setattr(Matcher, "follow", counting)
    branch.append(digits * 200 * (not appending))
    for _ in range(399):
        branch.append(digits * appending)
        branch.rewind(1)
    assert sum(followed) < 400 * (4 if appending else 12)
    assert len(branch._node.state.constraint.marks) < 30
    with pytest.raises(ValueError, match="forbids"):
        branch.append("!")
    branch.append("3!")
