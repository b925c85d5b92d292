"""A file's settings, each checked as it is read. One that nothing reads is refused."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from kvfork.arguments.checks import integer, number
from kvfork.loading.gguf.reader import StoredList

T = TypeVar("T")
MAX_SIZE = 1 << 30


class Settings:
    """Those whose names start with `prefix`."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._values = {name: value for name, value in values.items() if name.startswith(prefix)}
        self._unread = set(self._values)
        self.prefix = prefix

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        """With no default, it must be there."""
        self._unread.discard(self.prefix + name)
        if (value := self._values.get(self.prefix + name, default)) is None:
            raise ValueError(f"it has no {self.prefix}{name}")
        return value.items() if isinstance(value, StoredList) else value

    def everything(self) -> dict[str, Any]:
        return {name: self.get(name.removeprefix(self.prefix)) for name in self._values}

    def typed(self, name: str, kind: type[T], default: T | None = None) -> T:
        if not isinstance(value := self.get(name, default), kind):
            raise ValueError(
                f"{self.prefix}{name} must be of type {kind.__name__}, not {_shown(value)}"
            )
        return value

    def items(self, name: str, kind: type[T], count: int | None = None) -> list[T]:
        found = self.typed(name, list)
        if (found and not isinstance(found[0], kind)) or count not in (None, len(found)):
            some = "" if count is None else f"{count:,} "
            raise ValueError(f"{self.prefix}{name} must list {some}values of type {kind.__name__}")
        return found

    def size(self, name: str, default: int | None = None, low: int = 1) -> int:
        return integer(self.prefix + name, self.typed(name, int, default), low, MAX_SIZE)

    def sizes(self, name: str, layers: int, default: int | None = None) -> list[int]:
        """One for each layer. The file may have one for all."""
        if not isinstance(self.get(name, default), list):
            return [self.size(name, default)] * layers
        found = self.items(name, int, layers)
        return [integer(self.prefix + name, one, 0, MAX_SIZE) for one in found]

    def positive(self, name: str, default: float | None = None) -> float:
        return number(self.prefix + name, self.typed(name, float, default), above=0)

    def require(self, name: str, *supported: Any) -> Any:
        """The first is the default."""
        if (value := self.get(name, supported[0])) not in supported:
            raise ValueError(
                f"{self.prefix}{name} {_shown(value)} is not supported; kvfork runs "
                + ", ".join(map(str, supported))
            )
        return value

    def check_all_read(self, harmless: str) -> None:
        """`harmless` matches the names, less the prefix, of those that change no result."""
        for name in sorted(self._unread):
            if not re.fullmatch(harmless, name.removeprefix(self.prefix)):
                raise ValueError(f"it sets {name[:200]}, which kvfork does not know")


def _shown(value: object) -> str:
    return "a list" if isinstance(value, list) else repr(value)[:80]
