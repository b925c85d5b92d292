"""On the families' own chat templates, which TRL's package has."""

import re
from copy import copy
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from formats import HI, NOTATIONS, TOOLS, VOCAB, functions, read_reply
from tiny import tiny_tokenizer
from tokenizers import AddedToken

from kvfork import SamplingParams
from kvfork.engine.limits import Limits
from kvfork.structured.compiler import GrammarCompiler
from kvfork.text.chat import Chat
from kvfork.text.reader import chat_prompt
from kvfork.text.replies.choice import format_of
from kvfork.text.tokenizer import Tokenizer
from kvfork.text.tokens import Tokens
from kvfork.text.tools import tool_use

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
ARGUMENTS = {"city": 'São "Paulo"\n75001', "days": 2}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
END, EOT, EOS = ["<|im_end|>"], ["<|eot_id|>"], ["</s>"]
# A template's notation, what ends its turns, and whether it shows reasoning.
TEMPLATES = {
    "qwen2_5": ("qwen3", END, False),
    "qwen3": ("qwen3", END, True),
    "qwen3_vl": ("qwen3", END, False),
    "qwen3_5_think": ("qwen3.5", END, True),
    "qwen3_5_nothink": ("qwen3.5", END, False),
    "qwen3_coder": ("qwen3.5", END, False),
    "smollm3": ("qwen3", END, True),
    "llama3_1": ("llama3", EOT, False),
    "llama3_2": ("llama3", EOT, False),
    "deepseek_r1_distill_v2": ("deepseek", ["<\uff5cend▁of▁sentence\uff5c>"], False),
    "gemma4_v10": ("gemma4", ["<turn|>", "<|tool_response>"], True),
    "gptoss": ("gpt-oss", ["<|return|>", "<|call|>"], True),
    "glm4moe": ("glm4.5", ["<|observation|>"], True),
    "glm4_7": ("glm4.7", ["<|observation|>"], True),
    "mistral_7b_v0_3": ("mistral-nemo", EOS, False),
    "mistral_nemo": ("mistral-nemo", EOS, False),
    "mistral_medium_3_5": ("ministral3", EOS, True),
    "lfm2": ("lfm2", END, False),
    "lfm2_2_5_v5": ("lfm2", END, True),
    "lfm3": ("qwen3.5", END, True),
    "olmo3_instruct": ("olmo3", [*END, *EOS], False),
    "olmo3_think": ("olmo3", [*END, *EOS], True),
    "phi4_mini": ("phi4-mini", ["<|end|>"], False),
}
every_template = pytest.mark.parametrize("name", TEMPLATES)


@cache
def tokenizer_with(markers, ends, kind):
    hf = tiny_tokenizer()
    if kind != "text":
        hf.add_tokens([AddedToken(m, special=kind == "special", normalized=False) for m in markers])
    hf.add_tokens([AddedToken(end, special=True, normalized=False) for end in ends])
    return hf


def tokenizer_for(name, kind="special"):
    """The `kind` is that of the format's markers."""
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    ends = TEMPLATES[name][1] if name in TEMPLATES else ()
    hf = copy(tokenizer_with(format_of(template).tokens, tuple(ends), kind))
    hf.chat_template = template
    return Tokenizer(hf, VOCAB)


class Exchange:
    """The reply that a template writes for a message, as if it had been drawn."""

    def __init__(self, name, calls, kind="special"):
        _, ends, thinks = TEMPLATES[name]
        self.tokenizer = tokenizer_for(name, kind)
        self.options = {"tools": TOOLS, "enable_thinking": thinks}
        self.said = {"role": "assistant", "content": "" if calls else "It rains."}
        self.said |= {"tool_calls": [CALL]} if calls else {}
        self.said |= {"reasoning_content": "Let me see."} if thinks else {}
        start, whole = self.tokenizer.render(HI, self.options), self.rendered(self.said)
        assert whole.startswith(start)
        reply = whole.removeprefix(start)
        self.reply = reply[: min((reply.find(e) for e in ends if e in reply), default=None)]
        self.tokens = self.tokenizer.encode(self.reply, start=False)

    def rendered(self, message):
        options = self.options | {"add_generation_prompt": False}
        return self.tokenizer.render([*HI, message], options)

    def prompt(self, choice="auto"):
        return chat_prompt(self.tokenizer, HI, self.options, tool_use(TOOLS, choice))


@every_template
@pytest.mark.parametrize(
    ("calls", "kind"), [(False, "special"), (True, "special"), (True, "added"), (True, "text")]
)
def test_a_message_that_is_sent_back_renders_the_same(name, calls, kind):
    exchange = Exchange(name, calls, kind)
    prompt, said = exchange.prompt(), exchange.said
    assert type(prompt.form) is type(format_of(NOTATIONS[TEMPLATES[name][0]].template))
    message = read_reply(prompt, exchange.tokens)
    assert message["content"].lstrip(" ") == said["content"]
    assert message.get("reasoning_content") == said.get("reasoning_content")
    assert functions(message) == [("weather", ARGUMENTS)] * calls
    for call in message.get("tool_calls", ()):
        del call["id"]
    assert exchange.rendered(message) == exchange.rendered(said)


@every_template
@pytest.mark.parametrize("kind", ["special", "text"])
def test_the_grammar_takes_the_templates_own_call(name, kind):
    exchange = Exchange(name, True, kind)
    tokenizer, tokens = exchange.tokenizer, exchange.tokens
    if name == "lfm3":  # Its grammar is Qwen's, which has a blank line there.
        tokens = tokenizer.encode(exchange.reply.replace("</think>", "</think>\n\n"), start=False)
    limits = Limits(tokenizer, frozenset(), 4096, 4096, int, GrammarCompiler(tokenizer))
    prompt, start = limits.for_reply(exchange.prompt("required"), SamplingParams())
    assert tokenizer.decode(tokens[start.follow(tokens)[0] :], skip_special=False) == ""
    assert functions(read_reply(prompt, tokens)) == [("weather", ARGUMENTS)]


@every_template
@pytest.mark.parametrize("ends_its_turn", [False, True])
def test_a_branch_goes_on_as_the_template_does(name, ends_its_turn):
    exchange = Exchange(name, True)
    tokenizer, options = exchange.tokenizer, exchange.options
    ids, chat = Chat.begin(tokenizer, HI, options)
    tokens, history = Tokens(ids), list(HI)
    for identifier in ("call_1", "toolu_01AbCdEfGhIjKl"):
        result = {"role": "tool", "tool_call_id": identifier, "content": "rain"}
        history += [exchange.said | {"tool_calls": [CALL | {"id": identifier}]}, result]
        whole = tokenizer.render(history, options)
        after = whole[whole.rindex("75001") :].partition("days")[2]
        closing = exchange.reply.rpartition("days")[2]
        said = exchange.reply.removesuffix(closing) + after[: len(closing)]  # With its own id.
        expected = tokenizer.encode(said + after[len(closing) :], start=False)
        drawn = expected[: len(tokenizer.encode(said, start=False)) + ends_its_turn]
        tokens = tokens.plus(drawn)
        keep, added, chat = chat.add(tokenizer, tokens, [result])
        assert keep == tokens.length
        assert tokenizer.decode(drawn + added, False) == tokenizer.decode(expected, False)
        tokens = tokens.plus(added)


def test_llamas_end_of_a_message_closes_its_turn():
    hf = copy(tokenizer_with((), ("<|eom_id|>", *EOT), "text"))
    hf.chat_template = tokenizer_for("llama3_1").hf.chat_template
    tokenizer = Tokenizer(hf, VOCAB)
    ids, chat = Chat.begin(tokenizer, HI, {"tools": TOOLS})
    tokens = Tokens(ids + tokenizer.encode(NOTATIONS["llama3"].call + "<|eom_id|>", start=False))
    added = chat.add(tokenizer, tokens, [{"role": "tool", "content": "rain"}])[1]
    assert tokenizer.decode(added, False).startswith("<|start_header_id|>ipython")


@every_template
def test_what_clients_send_is_taken_and_no_text_is_lost(name):
    odd = {"a": {}, "b": {"type": "array"}, "c": {"type": "object"}, "d": True}
    functions = [
        {"name": "bare"},
        {"name": "odd", "description": None, "parameters": {"properties": odd}},
    ]
    tools = [{"type": "function", "function": one} for one in functions]
    broken = {"id": "call_0", "function": {"name": "odd", "arguments": '{"a": "unended'}}
    messages = [
        *HI,
        {"role": "assistant", "content": "Looking.", "tool_calls": [broken]},
        {"role": "tool", "tool_call_id": "call_0", "content": "Failed."},
        {"role": "assistant", "content": None},
        *HI,
        {"role": "assistant"},
        *HI,
    ]
    text = tokenizer_for(name).render(messages, {"tools": tools})
    assert [text.count(part) for part in ("Looking.", "unended", "Failed.")] == [1, 1, 1]
    assert ("bare" in text) == ("deepseek" not in name)  # Its template has no place for tools.


@pytest.mark.parametrize("name", ["llama3_1", "gptoss", "mistral_nemo", "lfm2", "olmo3_think"])
def test_several_calls_are_sent_back(name):
    said = {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]}
    results = [{"role": "tool", "content": "rain"}] * 2
    assert tokenizer_for(name).render([*HI, said, *results], {"tools": TOOLS}).count("75001") == 2


def test_each_result_follows_its_call_where_the_template_names_it_so():
    ping = {"id": "b", "function": {"name": "ping"}}
    said = {"role": "assistant", "tool_calls": [CALL | {"id": "a"}, ping]}
    results = [{"role": "tool", "tool_call_id": one, "content": one * 3} for one in "ba"]
    text = tokenizer_for("gptoss").render([*HI, said, *results], {"tools": TOOLS})
    pairs = re.findall(r'functions\.(\w+) to=assistant[^"]*"(\w+)', text)
    assert pairs == [("weather", "aaa"), ("ping", "bbb")]


def test_a_marker_of_calls_may_have_any_name():
    template = "{% for m in messages %}{% for c in m.tool_calls %}<|do|>{% endfor %}{% endfor %}"
    with pytest.raises(ValueError, match=r"^tools: .*<\|do\|>"):
        format_of(template).check(["ping"])
    format_of(template.replace("<|do|>", "{{ c }}")).check(["ping"])


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "inkling", "minicpm5", "muse_glimmer"])
def test_tools_are_refused_in_a_notation_that_is_not_known(name):
    tokenizer, options = tokenizer_for(name), {"tools": TOOLS}
    with pytest.raises(ValueError, match=r"^tools: .*cannot read \(<"):
        chat_prompt(tokenizer, HI, options, tool_use(TOOLS))
    assert chat_prompt(tokenizer, HI, options, tool_use(TOOLS, "none"))
    assert chat_prompt(tokenizer, HI, {}, tool_use(None))


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "phi3", "llama3", "mistral", "qwen2"])
def test_a_template_that_ignores_tools_is_read_as_hermes(name):
    prompt = chat_prompt(tokenizer_for(name), HI, {"tools": TOOLS}, tool_use(TOOLS))
    assert functions(
        prompt.message_of(prompt.tokenizer.encode(NOTATIONS["plain"].call, start=False))
    )
