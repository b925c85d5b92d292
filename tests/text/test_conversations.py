"""Every message reaches the prompt, and a long chat costs what its template makes it cost."""

import random
from copy import copy
from importlib.util import find_spec
from pathlib import Path

import pytest
from formats import HI, TOOLS, VOCAB, tokenizer_of
from tiny import TEMPLATE

from kvfork import BeamSearchParams, SamplingParams
from kvfork.text import chat
from kvfork.text.locality import is_local
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tokens import Tokens

REAL = {
    path.stem: path.read_text("utf-8")
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
}
CALL = {"id": "123456789", "type": "function", "function": {"name": "ping", "arguments": {}}}
EACH = "{% for m in messages %}@{{ m.role }}: {{ m.content }}<end>{% endfor %}"


def with_template(template):
    hf = copy(tokenizer_of("plain"))
    hf.chat_template = template
    return Tokenizer(hf, VOCAB)


def said(*roles):
    messages = [{"role": role, "content": f"text {at}."} for at, role in enumerate(roles)]
    for message, after in zip(messages, roles[1:], strict=False):
        if after == "tool":
            message["tool_calls"] = [CALL]
    return messages


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "qwen3_5_think", "llama3_1", "gemma4_v10"])
@pytest.mark.parametrize(
    "messages",
    [
        said("system", "developer", "user"),
        said("developer", "user", "assistant", "system", "user"),
        said("user", "assistant", "tool", "assistant", "user"),
    ],
    ids=["opening", "later", "beside a call"],
)
def test_every_text_is_in_the_prompt_once(name, messages):
    text = with_template(REAL[name]).render(messages, {"tools": TOOLS})
    assert [text.count(message["content"]) for message in messages] == [1] * len(messages)


def test_a_template_that_would_leave_a_text_out_is_refused(make_llm):
    llm = make_llm(chat_template=EACH.replace("messages", "messages if m.role != 'tool'"))
    with pytest.raises(ValueError, match=r"message 2 \(role 'tool'\)"):
        llm.chat([*said("user", "assistant"), {"role": "tool", "content": "user"}])
    branch = make_llm(chat_template=REAL["gptoss"], max_model_len=512).branch(HI)
    branch.append("yes")
    with pytest.raises(ValueError, match="leave out"):
        branch.append_messages(said("system", "user"))


def converse(tokenizer, turns):
    rng, (ids, state) = random.Random(0), chat.Chat.begin(tokenizer, said("system", "user"), {})
    tokens = Tokens(ids)
    for turn in range(turns):
        messages = [{"role": "user", "content": f"q{turn}"}]
        if rng.random() < 0.5:
            tokens = tokens.plus(tokenizer.encode(f"a{turn}", start=False))
        else:
            messages.insert(0, {"role": "assistant", "content": f"a{turn}"})
        keep, added, state = state.add(tokenizer, tokens, messages)
        tokens = tokens.cut(keep).plus(added)
    return tokens.ids()


@pytest.mark.parametrize("name", [name for name, text in REAL.items() if is_local(text)])
def test_the_middle_of_a_chat_is_left_out_only_where_that_changes_nothing(name, monkeypatch):
    def outcome():
        try:
            return converse(with_template(REAL[name]), 12)
        except ValueError as error:
            return str(error)

    short = outcome()
    monkeypatch.setattr(chat, "is_local", lambda _: False)
    assert short == outcome()


@pytest.mark.parametrize(
    "part",
    [
        "{{ loop.index }}", "{{ messages | length }}", "{{ messages[9].content }}",
        "{{ messages | selectattr('name') | list }}", "{{ loop.cycle(1, 2, 3) }}",
        "{% if loop.index0 == 20 %}!{% endif %}", "{% set n = namespace(a=1) %}",
        "{% for o in messages %}.{% endfor %}", "{% set all = messages or [] %}{{ all[9] }}",
        "{% set outer = loop %}", "{% if m.name %}{% break %}{% endif %}",
    ],
)  # fmt: skip
def test_a_template_that_may_look_further_is_known(part):
    assert all(map(is_local, (EACH, TEMPLATE, REAL["qwen2_5"], REAL["llama3_1"])))
    assert not is_local(EACH.replace("@", part))


def test_a_long_chat_costs_in_proportion(make_llm, tmp_path, monkeypatch):
    llm = make_llm(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    rendered, render, sizes = [], Tokenizer.render, []

    def counting(self, messages, *more):
        rendered.append(len(messages))
        return render(self, messages, *more)

    monkeypatch.setattr(Tokenizer, "render", counting)
    branch = llm.branch(HI)
    for _ in range(2):
        for _ in range(100):
            branch.append("x")
            branch.append_messages([{"role": "user", "content": "y"}])
        llm.save(branch, tmp_path / "chat")
        sizes.append((tmp_path / "chat").stat().st_size)
    assert max(rendered) <= 16
    assert sizes[1] < 2.1 * sizes[0]
    assert llm.load(tmp_path / "chat")[0].text == "hi" + "xy" * 200


def test_every_call_takes_every_kind_of_prompt(make_llm):
    llm, params = make_llm(), SamplingParams(seed=0, max_tokens=4)
    root = llm.branch(HI)
    text, ids = llm.tokenizer.decode(root.token_ids), root.token_ids
    assert llm.generate(HI, params)[0].outputs == llm.chat(HI, params)[0].outputs
    for call in [
        lambda one: llm.generate(one, params)[-1].outputs[0].token_ids,
        lambda one: llm.beam_search(one, BeamSearchParams(max_tokens=3))[-1].outputs[0].token_ids,
        lambda one: llm.vote(one, "a", params)[-1].result.outputs[0].token_ids,
        lambda one: llm.score(one, ["a"])[-1],
        lambda one: llm.next_logprobs(one)[-1].tolist(),
        lambda one: llm.hidden_states(one)[-1].tolist(),
    ]:
        assert all(call(one) == call(root) for one in (HI, text, ids, [ids], ["a", HI]))
    assert llm.branch(root).token_ids == ids
    assert llm.beam_search(HI)[0].outputs[0].message["role"] == "assistant"
    root.free()
    assert llm.stats().blocks_used == 0


def test_a_branch_goes_on_with_a_final_message(make_llm):
    llm, begun = make_llm(), [*HI, {"role": "assistant", "content": "Well"}]
    branch = llm.branch(begun, continue_final_message=True)
    [result] = llm.chat(begun, SamplingParams(max_tokens=1), continue_final_message=True)
    assert branch.token_ids == result.prompt_token_ids
    branch.append(", no")
    branch.append_messages(HI)
    whole = [*HI, {"role": "assistant", "content": "Well, no"}, *HI]
    assert branch.token_ids == llm.branch(whole).token_ids
