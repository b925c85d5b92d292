"""Small chat templates in each family's format, and a model that says what it is told to."""

import json
import re
from dataclasses import dataclass
from functools import cache

from tiny import tiny_tokenizer
from tokenizers import AddedToken

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string"},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city"],
        },
    },
}
PING = {"type": "function", "function": {"name": "ping", "description": "Are you there?"}}
TOOLS = [WEATHER, PING]
HI = [{"role": "user", "content": "hi"}]


@dataclass(frozen=True)
class Family:
    assistant: str  # Jinja for the message m, up to its end.
    call: str  # Of weather, for 75001 and 2 days.
    thought: str = ""  # With %s for the reasoning.
    answer: str = "%s"
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    opening: str = ""

    @property
    def template(self):
        return (
            "<s>{% for t in tools or [] %}tool {{ t.function.name }}\n{% endfor %}"
            "{% if enable_thinking is false %}no thinking\n{% endif %}"
            "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
            + self.assistant
            + "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
            "{% if add_generation_prompt %}assistant:{{ " + repr(self.opening) + " }}{% endif %}"
        )


_THINK = (
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}"
)
_QWEN = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_JSON_CALL = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "75001", "days": 2}}\n</tool_call>'
)
FAMILIES = {
    "qwen3": Family(
        _THINK + "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}",
        _JSON_CALL,
        "<think>\n%s\n</think>\n\n",
        added=_QWEN,
    ),
    # Its markers are no tokens, and its template has no place for calls or reasoning.
    "smollm3": Family(
        "{# <think> <tool_call> #}{{ m.content }}", _JSON_CALL, "<think>\n%s\n</think>\n\n"
    ),
    "plain": Family("{{ m.content }}", _JSON_CALL),
    "qwen3.5": Family(
        _THINK + "<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>{% endfor %}",
        "<tool_call>\n<function=weather>\n<parameter=city>\n75001\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        "%s\n</think>\n\n",
        added=_QWEN,
        opening="<think>\n",
    ),
    "llama3": Family(
        "{# <|start_header_id|> #}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}",
        '{"name": "weather", "parameters": {"city": "75001", "days": 2}}',
        special=("<|python_tag|>",),
    ),
    "gemma4": Family(
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
        "{% endif %}{{ m.content }}{% for c in m.tool_calls %}"
        "<|tool_call>call:{{ c.function.name }}"
        "{{ '{' }}{% for k, v in c.function.arguments | items %}{{ ',' if not loop.first }}{{ k }}:"
        '{% if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v }}{% endif %}{% endfor %}}<tool_call|>'
        "{% endfor %}",
        '<|tool_call>call:weather{city:<|"|>75001<|"|>,days:2}<tool_call|>',
        "<|channel>thought\n%s\n<channel|>",
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "gpt-oss": Family(
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% endif %}{% for c in m.tool_calls %} to=functions.{{ c.function.name }}<|channel|>"
        "commentary json<|message|>{{ c.function.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{% endfor %}",
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "75001", "days": 2}'
        "<|call|>",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        "<|channel|>final<|message|>%s",
        special=("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"),
    ),
}
_ARGUMENTS = '{"city": "75001", "days": 2}'
_LISTED = f'[{{"name": "weather", "arguments": {_ARGUMENTS}}}]'
_PAIRS = 'weather(city="75001", days=2)'
_GLM = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_GLM_CALL = (
    "<tool_call>weather|<arg_key>city</arg_key>|<arg_value>75001</arg_value>|"
    "<arg_key>days</arg_key>|<arg_value>2</arg_value>|</tool_call>"
)
_MISTRAL = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]")
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = _DEEPSEEK = tuple(
    f"<\uff5ctool▁{words}\uff5c>"
    for words in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)


def _naming(markers, *fields, **more):
    """A family whose template only names the markers by which its format is known."""
    return Family("{# " + markers + " #}{{ m.content }}", *fields, **more)


# Only the tests of tests/text go through these too.
NOTATIONS = FAMILIES | {
    "glm4.5": _naming(
        "<think> <tool_call> <arg_key>",
        _GLM_CALL.replace("|", "\n"),
        "\n<think>%s</think>\n",
        added=(*_QWEN, *_GLM),
    ),
    "glm4.7": _naming(
        "<think> <tool_call> </arg_key><arg_value>",
        _GLM_CALL.replace("|", ""),
        "%s</think>",
        opening="<think>",
    ),
    "mistral-nemo": _naming("[TOOL_CALLS]", f"[TOOL_CALLS]{_LISTED}", special=_MISTRAL[:1]),
    "mistral-small": _naming(
        "[TOOL_CALLS] [CALL_ID] [ARGS]", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_ARGUMENTS}"
    ),
    "ministral3": _naming(
        "[TOOL_CALLS] [ARGS]",
        f"[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}",
        "[THINK]%s[/THINK]",
        special=_MISTRAL,
    ),
    "lfm2": _naming(
        "<|tool_list_start|>",
        f"<|tool_call_start|>[{_PAIRS}]<|tool_call_end|>",
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "olmo3": _naming(
        "<functions> <function_calls> environment 'tool' if tools",
        f"<function_calls>{_PAIRS}</function_calls>",
        added=("<function_calls>", "</function_calls>"),
    ),
    "llama-pythonic": _naming(
        "<|start_header_id|> [func_name1(", f"[{_PAIRS}]", special=("<|python_tag|>",)
    ),
    "granite3.2": _naming(
        "<|start_of_role|> <|tool_call|> Here is my thought process",
        f"<|tool_call|>{_LISTED}",
        "Here is my thought process:\n%s\nHere is my response:\n\n",
        special=("<|tool_call|>",),
    ),
    "granite3.3": _naming(
        "<|start_of_role|> <|tool_call|> <think> <response>",
        f"<|tool_call|>{_LISTED}",
        "<think>%s</think>",
        "<response>%s</response>",
    ),
    "phi4-mini": _naming(
        "<|tool|> <|/tool|>",
        f"<|tool_call|>{_LISTED}<|/tool_call|>",
        added=("<|tool_call|>", "<|/tool_call|>"),
    ),
    "functools": _naming("functools[", f"functools{_LISTED}"),
    "functiongemma": _naming(
        "<start_function_call>",
        "<start_function_call>call:weather{city:<escape>75001<escape>,days:2}<end_function_call>",
        special=("<start_function_call>", "<end_function_call>", "<escape>"),
    ),
    "deepseek": _naming(
        f"<think> {_CALLS} ```json",
        f"{_CALLS}{_CALL}function{_SEPARATOR}weather\n```json\n{_ARGUMENTS}\n```"
        f"{_CALL_END}{_CALLS_END}",
        "%s\n</think>\n\n",
        special=_DEEPSEEK,
        opening="<think>\n",
    ),
}
VOCAB = 336  # Room for any family's tokens.


@cache
def tokenizer_of(name):
    family, tokenizer = NOTATIONS[name], tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in family.added])
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in family.special])
    tokenizer.chat_template = family.template
    return tokenizer


def functions(message):
    return [
        (c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())
    ]


def streamed(prompt, tokens, reason="stop"):
    """The events of each token."""
    from kvfork.outputs import Delta
    from kvfork.text.incremental import Detokenizer
    from kvfork.text.reader import Reader

    reader, detokenizer, reads = Reader(prompt), Detokenizer(prompt.tokenizer, prompt.tokens), []
    rest = {"index": 0, "token_logprobs": [], "top_logprobs": [], "stop_reason": None}
    for count, token in enumerate(tokens, 1):
        text, last = detokenizer.push(token), count == len(tokens)
        text += detokenizer.flush() if last else ""
        delta = Delta(text=text, token_ids=[token], finish_reason=reason if last else None, **rest)
        reads.append(reader.read(delta))
    return reads


def checked(events):
    """Their message, if they keep the promises of `events.py`."""
    from kvfork.text.replies.events import Arguments, CallBegun, CallEnded, message_of

    pieces = None
    for event in events:
        assert getattr(event, "text", None) != ""
        assert (pieces is not None) == isinstance(event, Arguments | CallEnded)
        if isinstance(event, CallBegun):
            assert re.fullmatch("[0-9a-zA-Z]{9}", event.id)
            pieces = []
        elif isinstance(event, Arguments):
            pieces.append(event.text)
        elif isinstance(event, CallEnded):
            text, pieces = "".join(pieces), None
            try:
                assert json.loads(text) == event.arguments
            except (ValueError, RecursionError):
                assert event.arguments is None
            else:
                pairs = json.loads(text, object_pairs_hook=list)
                dumped = json.dumps(event.arguments, ensure_ascii=False)
                assert text == dumped or pairs != json.loads(dumped, object_pairs_hook=list)
    assert pieces is None
    return message_of(events)


def read_reply(prompt, tokens, reason="stop"):
    """A token at a time, which must come to the same as all at once."""
    from kvfork.outputs import Output
    from kvfork.text.incremental import continue_text

    message = checked([event for some in streamed(prompt, tokens, reason) for event in some])
    text = continue_text(prompt.tokenizer, prompt.tokens, tokens)
    rest = {"index": 0, "token_logprobs": [], "top_logprobs": [], "finish_reason": reason}
    assert message == prompt.message(Output(text=text, token_ids=tokens, **rest))
    return message


def script(monkeypatch, tokenizer, *replies):
    """From now on sample i says reply i and ends its turn, whatever the model draws."""
    from kvfork.engine.jobs.continuation import ContinuationJob
    from kvfork.sampling.sample import Sample

    accept = getattr(Sample.accept, "original", Sample.accept)
    scripts = [tokenizer.encode(reply + "<end>", add_special_tokens=False) for reply in replies]

    def scripted(self, pick):
        return accept(self, (scripts[self.index % len(scripts)][len(self.tokens)], *pick[1:]))

    scripted.original = accept
    monkeypatch.setattr(Sample, "accept", scripted)
    # With no `sample` on a sequence, each of its tokens goes through `accept`.
    monkeypatch.setattr(
        ContinuationJob, "_assign", lambda job, *pair: job._samples_on.update([pair])
    )
