"""In a chat, a stop string counts in the reply's content."""

from dataclasses import replace

import pytest
from any_drafts import AnyDrafts
from formats import HI, NOTATIONS, PING, TOOLS, VOCAB, WEATHER, functions, script, tokenizer_of
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfork import SamplingParams, StructuredOutputsParams
from kvfork.outputs import Output
from kvfork.text.incremental import Detokenizer
from kvfork.text.reader import chat_prompt
from kvfork.text.reply_stops import ReplyStopFinder, ReplyStops
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tools import tool_use

CALL = ("weather", {"city": "75001", "days": 2})


def prompt_of(name, tools=TOOLS):
    tokenizer = Tokenizer(tokenizer_of(name), VOCAB)
    return chat_prompt(tokenizer, HI, {"tools": tools}, tool_use(tools))


def stopped(prompt, text, stops, include=False):
    """The message, and the string that ended it."""
    finder = ReplyStopFinder(ReplyStops.of(prompt, stops), include)
    tokens, said, stop = prompt.tokenizer.encode(text + "<end>", start=False), "", None
    detokenizer = Detokenizer(prompt.tokenizer, prompt.tokens)
    for count, token in enumerate(tokens, 1):
        reason = "stop" if count == len(tokens) else None
        new, stop = finder.push(token, detokenizer.push(token), True, reason)
        said += new
        if stop:
            break
    rest = {"index": 0, "token_logprobs": [], "top_logprobs": [], "finish_reason": "stop"}
    return prompt.message(Output(text=said, token_ids=tokens[:count], **rest)), stop


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_stop_string_cuts_neither_reasoning_nor_a_call(name):
    family, prompt, stops = NOTATIONS[name], prompt_of(name), ["500", "\n", '"', "a"]
    thought = family.thought and family.thought % "a\n500"
    message, stop = stopped(prompt, thought + family.call, stops)
    assert (message["content"], functions(message), stop) == ("", [CALL], None)
    for include in (False, True):
        message, stop = stopped(prompt, thought + family.answer % "Is 5 500 so?", stops, include)
        assert (message["content"], stop) == ("Is 5 " + "500" * include, "500")
        assert message.get("reasoning_content", "") == (thought and "a\n500")


def test_space_beside_a_call_is_no_content():
    prompt, call = prompt_of("qwen3"), NOTATIONS["qwen3"].call
    message, stop = stopped(prompt, f"So.\n{call}\n{call}\n", ["\n"])
    assert (message["content"], functions(message), stop) == ("So.", [CALL] * 2, None)
    assert stopped(prompt, "So.\nAnd", ["\n"])[0]["content"] == "So."
    assert stopped(prompt, "\nSo.", ["\n"])[0]["content"] == ""


def test_a_stop_string_with_a_marker_counts_anywhere():
    prompt, call = prompt_of("qwen3"), NOTATIONS["qwen3"].call
    message, stop = stopped(prompt, "<think>\nHm.\n</think>\n\nSo.", ["\n</think>"])
    assert (message["reasoning_content"], message["content"], stop) == ("Hm.", "", "\n</think>")
    assert functions(stopped(prompt, call * 2, ["</tool_call>"])[0]) == [CALL]


def test_a_reply_that_has_begun_is_read_from_its_start():
    prompt = replace(prompt_of("gemma4"), said="<|channel>thought\nHm")
    assert stopped(prompt, ". So.<channel|>Yes. No.", ["."])[0]["content"] == "Yes"


@pytest.mark.parametrize("name", ["qwen3", "ministral3", "gpt-oss"])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(content=st.text("ab \n", max_size=12), stop=st.text("ab \n", min_size=1, max_size=3))
def test_the_content_is_cut_where_any_text_would_be(name, content, stop):
    family, content = NOTATIONS[name], f"c{content}"
    text = family.thought % f"c{stop}c" + family.answer % content
    assert stopped(prompt_of(name), text, [stop])[0]["content"] == content.partition(stop)[0]


def test_only_chats_stop_so_and_only_in_free_content(make_llm, chat_model, monkeypatch):
    llm, params = make_llm(chat_model, tokenizer=tokenizer_of("qwen3")), SamplingParams(stop="5")
    thought = NOTATIONS["qwen3"].thought % "5 less 1"
    strict = [{"function": WEATHER["function"] | {"strict": True}}, PING]

    def chat(text, params=params, **options):
        script(monkeypatch, llm.tokenizer, thought + text)
        [output] = llm.chat(HI, params, **options)[0].outputs
        return output

    output = chat("4, not 5.")
    assert (output.message["content"], output.stop_reason) == ("4, not ", "5")
    assert "".join(delta.text for delta in llm.stream(HI, params)) == output.text
    assert llm.generate(llm.branch(HI).token_ids, params)[0].outputs[0].text == "<think>\n"
    assert chat("4, not 5.", tools=strict).message == output.message
    assert functions(chat(NOTATIONS["qwen3"].call, tools=strict).message) == [CALL]
    held = replace(params, structured_outputs=StructuredOutputsParams(regex=r"\d+"))
    assert chat("456", held).message["content"] == "456"
    assert chat("5 or 45.", replace(params, min_tokens=16)).message["content"] == "5 or 4"


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_stop_a_chat_where_it_would_have(make_llm, chat_model, monkeypatch, overlap):
    AnyDrafts(monkeypatch)
    options = {"tokenizer": tokenizer_of("qwen3"), "overlap": overlap}
    plain, drafting = (make_llm(chat_model, **options, speculate=it) for it in (False, "auto"))
    allowed = plain.tokenizer.encode("<think></think>ab \n", add_special_tokens=False)
    params = SamplingParams(
        n=16, seed=0, temperature=9, max_tokens=40, stop=["b\n", "  "], allowed_token_ids=allowed
    )
    [result] = plain.chat(HI, params)
    assert drafting.chat(HI, params) == [result]
    assert drafting.stats().tokens_accepted
    assert sum(output.stop_reason in params.stop for output in result.outputs) > 8
