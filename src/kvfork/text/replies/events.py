"""A reply as a stream of events, of which every API and the library's messages are spellings.

A call is `CallBegun`, any number of `Arguments`, and `CallEnded`, with nothing else between them.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from kvfork.text.tools import Json


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of their JSON text, which is whole only once the call is known to be well formed."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """With None, it turned out malformed or was cut off, and its text follows as content."""

    arguments: Json | None


Event = Reasoning | Content | CallBegun | Arguments | CallEnded


def message_of(events: Iterable[Event]) -> Json:
    """The assistant's message, as the library gives it and as chat templates take it."""
    reasoning, content, calls, begun = [], [], [], CallBegun("", "")
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Content(text):
                content.append(text)
            case CallBegun():
                begun = event
            case CallEnded(arguments) if arguments is not None:
                function = {"name": begun.name, "arguments": arguments}
                calls.append({"id": begun.id, "type": "function", "function": function})
    others = {"reasoning_content": "".join(reasoning), "tool_calls": calls}
    message = {"role": "assistant", "content": "".join(content)}
    return message | {name: value for name, value in others.items() if value}
