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
VOCAB = 336  # Room for any family's tokens.


@cache
def tokenizer_of(name):
    family, tokenizer = FAMILIES[name], tiny_tokenizer()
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
