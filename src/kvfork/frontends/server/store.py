"""The responses that clients may fetch, or go on from."""

import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from threading import Lock

from kvfork.client.kept_chat import KeptChat
from kvfork.frontends.openai.errors import ApiError
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.text.tools import Json


@dataclass(frozen=True, eq=False)
class Stored:
    id: str
    scope: str | None
    sender: str  # One sender may make any number of scopes.
    text: str  # Its JSON.
    chat: KeptChat
    instructed: bool  # The chat's first message is its `instructions`, which do not carry over.
    size: int  # In bytes, as if it shared nothing with the responses before it.
    born: float = field(default_factory=lambda: time.monotonic())

    @property
    def history(self) -> list[Json]:
        return self.chat.messages[self.instructed :]


class Store:
    """Any thread may use it. When it is full, the sender who has most loses their oldest."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._lock = Lock()
        self._all = OrderedDict[str, Stored]()  # The oldest first.
        self._by_sender: dict[str, OrderedDict[str, Stored]] = {}  # The least recently used first.
        self._sizes = Counter[str]()
        self.size = 0

    def __len__(self) -> int:
        return len(self._all)

    def add(self, stored: Stored) -> bool:
        """False if it alone is past the limit. Otherwise its chat is the store's to free."""
        settings = self._settings
        if stored.size > settings.max_stored_size:
            return False
        with self._lock:
            while len(self._all) >= settings.max_stored_responses:
                self._evict(max(self._by_sender, key=lambda one: len(self._by_sender[one])))
            while self.size + stored.size > settings.max_stored_size:
                self._evict(self._sizes.most_common(1)[0][0])
            self._all[stored.id] = stored
            self._by_sender.setdefault(stored.sender, OrderedDict())[stored.id] = stored
            self._sizes[stored.sender] += stored.size
            self.size += stored.size
        return True

    def get(self, identifier: str, scope: str | None, param: str | None = None) -> Stored:
        """One of another scope is refused exactly as one that never was."""
        self.expire()
        with self._lock:
            if not (stored := self._all.get(identifier)) or stored.scope != scope:
                raise ApiError(
                    404,
                    f"no response {identifier[:100]!r} is stored for this key, user, "
                    "safety_identifier and cache_salt. It may have been deleted, or have expired",
                    param,
                    "previous_response_not_found" if param == "previous_response_id" else None,
                )
            self._by_sender[stored.sender].move_to_end(identifier)
            return stored

    def delete(self, identifier: str, scope: str | None) -> None:
        stored = self.get(identifier, scope)
        with self._lock:
            if identifier in self._all:
                self._remove(stored)

    def expire(self, age: float | None = None) -> None:
        latest = time.monotonic() - (self._settings.max_stored_age if age is None else age)
        with self._lock:
            while self._all and (oldest := next(iter(self._all.values()))).born <= latest:
                self._remove(oldest)

    def _evict(self, sender: str) -> None:
        self._remove(next(iter(self._by_sender[sender].values())))

    def _remove(self, stored: Stored) -> None:
        del self._all[stored.id], self._by_sender[stored.sender][stored.id]
        self._sizes[stored.sender] -= stored.size
        self.size -= stored.size
        if not self._by_sender[stored.sender]:
            del self._by_sender[stored.sender], self._sizes[stored.sender]
        stored.chat.free()
