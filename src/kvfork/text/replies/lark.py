"""Writes a grammar in llguidance's Lark, a rule at a time."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

ANY_TEXT = "/(?s:.*)/"
SPACE = r"\s\x1c-\x1f"  # Within a class: all that Python's `strip` takes.
# A schema with this keyword is refused, rather than lose an alternative that cannot be enforced.
WHOLE = "x-kvfork-whole"


class Spelling(Protocol):
    """A marker that is a token of its own is matched as that token, and never by text."""

    def literal(self, text: str) -> str: ...
    def spelt(self, text: str) -> str: ...
    def has_special(self, text: str) -> bool: ...


class Lark:
    """Each method returns an expression, to be joined to others by spaces."""

    def __init__(self, spelling: Spelling) -> None:
        self.text = spelling.literal
        self.spelt = spelling.spelt  # For a value, which keeps its text even if a token has that.
        self._is_token = spelling.has_special
        self.whole = False  # Whether the next schemas have to be `WHOLE`.
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def either(self, alternatives: Iterable[str]) -> str:
        return self._rule(" | ".join(alternatives))

    def json(self, schema: Any) -> str:
        schema = schema | {WHOLE: True} if self.whole and isinstance(schema, dict) else schema
        return self._rule(f"%json {json.dumps(schema)}")

    def spelt_before(self, value: str, marker: str) -> str:
        if self._is_token(marker):
            return f"{self.spelt(value)} {self.text(marker)}"
        return self.spelt(value + marker)

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text, up to and with the marker."""
        return self._rule(f"{text} {self.text(marker)}", "" if self._is_token(marker) else "[lazy]")

    def without(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text in which the marker is not spelt out."""
        return self._terminal(f"{text} & ~/(?s:.*){_escaped(marker)}(?s:.*)/")

    def not_opening_with(self, marker: str, text: str = ANY_TEXT) -> str:
        return self._terminal(f"{text} & ~/[{SPACE}]*{_escaped(marker)}(?s:.*)/")

    def up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """As `through`, where the text cannot pass for the marker's token."""
        if not self._is_token(marker):
            return self.through(marker, text)
        text = self.without(marker, text)
        if marker.startswith("\n"):  # The text would take that, and leave none for the marker.
            text, marker = self._terminal(rf"{text} & /(?s:.*)\n/"), marker[1:]
        return f"{text} {self.text(marker)}"

    def listed(self, item: str, separator: str, several: bool) -> str:
        return f"{item} ({self.text(separator)} {item})*" if several else item

    def members(self, members: Sequence[tuple[str, bool]], separator: str = "") -> str:
        """In order. Those that are not required may be left out."""
        between, first, rest = self.text(separator) if separator else "", '""', '""'
        for member, required in reversed(members):
            first = self.either([f"{member} {rest}", *([] if required else [first])])
            rest = self._rule(f"({between} {member}){'' if required else '?'} {rest}")
        return first

    def _rule(self, body: str, option: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{option}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


def _escaped(marker: str) -> str:
    return re.sub(r"[|/\[\]]", r"\\\g<0>", marker).replace("\n", r"\n")
