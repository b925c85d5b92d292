"""The items of a Responses request's input, and the messages that they stand for."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from kvfork.frontends.openai.chat_request import add_message, calling
from kvfork.frontends.openai.messages import TextPart, text_of
from kvfork.frontends.openai.objects import Many, Object, by_type
from kvfork.text.tools import Json


class _Item(Object):
    id: str | None = None
    status: str | None = None

    def message(self) -> Json | None:
        raise NotImplementedError


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[TextPart]
    phase: str | None = None

    def message(self) -> Json:
        return {"role": self.role, "content": text_of(self.content)}


class FunctionCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""
    caller: Any = None
    parsed_arguments: Any = None  # The official client's addition.

    def message(self) -> Json:
        return calling(self.call_id, self.name, self.arguments)


class FunctionCallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Many[TextPart]
    name: str | None = None
    caller: Any = None

    def message(self) -> Json:
        return {"role": "tool", "content": text_of(self.output), "tool_call_id": self.call_id}


class Thought(Object):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Many[Thought] | None = None
    summary: Many[Thought] | None = None
    encrypted_content: str | None = None  # Another server's, which nobody else can read.

    def message(self) -> Json | None:
        text = "\n".join(part.text for part in self.content or self.summary or ())
        return {"role": "assistant", "content": "", "reasoning_content": text} if text else None


class ItemReference(Object):
    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """An id alone is a reference."""
    given = {name for name in item if item[name] is not None} if isinstance(item, dict) else ()
    return item | {"type": "item_reference"} if given == {"id"} else item


_ITEMS: dict[str, type[_Item]] = {
    "message": MessageItem,
    "function_call": FunctionCall,
    "function_call_output": FunctionCallOutput,
    "reasoning": ReasoningItem,
}
Item = Annotated[
    MessageItem | FunctionCall | FunctionCallOutput | ReasoningItem | ItemReference,
    by_type("an item", {**_ITEMS, "item_reference": ItemReference}, "message"),
    BeforeValidator(_typed),  # Pydantic runs the last one first.
]


def messages_of(items: Iterable[Item], stored: Callable[[str], Json]) -> list[Json]:
    """`stored` finds an item of an earlier response by its id."""
    messages: list[Json] = []
    for item in items:
        known = item if isinstance(item, _Item) else _validated(stored(item.id))
        if message := known.message():
            add_message(messages, message)
    return messages


def _validated(item: Json) -> _Item:
    return _ITEMS[item["type"]].model_validate(item)
