"""Arguments that each stand between tags. A string is bare, so only the schema tells "1" from 1."""

import re
from abc import abstractmethod
from typing import Any, ClassVar

from kvfork.text.replies.calls import Calls
from kvfork.text.replies.cursor import Cursor, Wait, Write
from kvfork.text.replies.format import Markers, ReplyFormat
from kvfork.text.replies.lark import Lark
from kvfork.text.replies.schemas import Member, arguments_schema, members_of, types_of
from kvfork.text.replies.strings import dumped, raw_string
from kvfork.text.replies.values import JSON, copy_value, value_of
from kvfork.text.tools import Json

_KEY = re.compile(r"[^<>\n]*")
_NULLS = ("null", "None")
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Tagged(ReplyFormat):
    key: ClassVar[Markers]
    value: ClassVar[Markers]  # With the space that a grammar puts around them.
    value_ends: ClassVar[tuple[str, ...]]  # As a model may write them.
    after_values: ClassVar[tuple[str, ...]]  # What may follow the last.

    @abstractmethod
    def _open_value(self, text: Cursor) -> Wait[str]:
        """Take what a model may write between a key and its value."""

    def _read_arguments(self, calls: Calls) -> Wait[None]:
        text, tool = calls.text, calls.tools[calls.name or ""]
        yield from text.space()
        if text.is_at("{"):
            yield from calls.read_arguments(JSON)
            return
        schema = arguments_schema(tool) if calls.exact else tool.parameters
        members = (calls.exact and members_of(schema, schema)) or ()
        in_json = {one.name for one in members if not (one.any_string or one.strings)}
        listed = {one.name for one in members if one.strings}
        while (yield from text.skip_spaced(self.key.open)):
            key = yield from text.run(_KEY)
            yield from text.expect(self.key.close)
            yield from self._open_value(text)
            calls.key(key)
            if key in in_json:
                yield from self._json_value(text, calls.write)
                continue
            bare = _Bare({"string"} if key in listed else types_of(schema, key), calls.write)
            if calls.exact:
                yield from raw_string(self.value.close, text, bare.add)
            else:
                yield from self._free_value(text, bare.add)
            bare.end()

    def _json_value(self, text: Cursor, write: Write) -> Wait[None]:
        if word := (yield from text.skip("True", "False")):
            write(word.lower())
        else:
            yield from copy_value(text, JSON, write)
        yield from text.expect(self.value.close.strip())

    def _free_value(self, text: Cursor, write: Write) -> Wait[None]:
        """Its closing tag is part of it, unless another tag follows."""
        while end := (yield from text.until(self.value_ends, write)):
            space = yield from text.space()
            if not text.unread or (yield from text.peek(self.key.open, *self.after_values)):
                return
            text.back_to(text.position - len(space))
            write(end)
        raise ValueError("a value with no end")

    def _arguments_rule(self, lark: Lark, schema: Json, after_json: str) -> str:
        members = members_of(schema, schema)
        if members is None or not all(self._can_be_bare(schema, one) for one in members):
            return f"{lark.json(schema)} {lark.text(after_json)}"  # Only JSON can hold to this.
        return lark.members([(self._member_rule(lark, one), one.required) for one in members])

    def _can_be_bare(self, schema: Json, member: Member) -> bool:
        types, end = types_of(schema, member.name), self.value.close
        if member.strings:
            return not any(end in string + end[:-1] for string in member.strings)
        return bool(member.any_string or (types and "string" not in types))

    def _member_rule(self, lark: Lark, member: Member) -> str:
        head, tail = member.name.join(self.key) + self.value.open, self.value.close
        if member.any_string:
            value = lark.up_to(tail)
        elif member.strings:
            value = lark.either(lark.spelt_before(string, tail) for string in member.strings)
        elif member.rules == {"type": "boolean"}:
            words = ("true", "false", "True", "False")
            value = lark.either(lark.text(word + tail) for word in words)
        else:
            value = f"{lark.json(member.schema)} {lark.text(tail)}"
        return f"{lark.text(head)} {value}"


class _Bare:
    """A value's text, which is held back for as long as it may be anything but a string."""

    def __init__(self, types: set[str], write: Write) -> None:
        self._types, self._write = types, write
        self._textual = types - {"null"} == {"string"}
        self._held: list[str] = []
        self._letters = 0
        self._flows = False

    def add(self, text: str) -> None:
        if self._flows:
            self._write(dumped(text)[1:-1])
            return
        self._held.append(text)
        self._letters += len(text.strip())
        if self._textual and ("null" not in self._types or self._letters > len(_NULLS[0])):
            self._write(dumped("".join(self._held))[:-1])
            self._flows = True

    def end(self) -> None:
        self._write('"' if self._flows else dumped(self._typed("".join(self._held))))

    def _typed(self, text: str) -> Any:
        if self._textual:
            return None if text.strip() in _NULLS else text
        try:
            value = value_of(text)
        except ValueError:
            return text
        fits = _TYPES.get(type(value), set())
        return value if fits & self._types or (fits and "string" not in self._types) else text
