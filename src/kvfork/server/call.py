"""One HTTP request's work, as the event loop and the engine's thread share it."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from kvfork.engine.loop import Job
from kvfork.engine.request import Request
from kvfork.engine.scoring import Scoring
from kvfork.outputs import Delta
from kvfork.server.errors import ApiError


@dataclass(frozen=True)
class Part:
    """One prompt of a call."""

    tokens: list[int]
    echo: str | None  # The prompt's text, if the choices begin with it.
    scoring: Scoring | None  # For the logprobs of an echo.
    request: Request | None  # None with max_tokens=0.

    @property
    def jobs(self) -> list[Job]:
        return [job for job in (self.scoring, self.request) if job]


@dataclass(eq=False)
class Call:
    parts: list[Part]
    n: int
    top_logprobs: int | None  # None for no logprobs at all.
    stream: bool
    arrived: float = field(default_factory=time.monotonic)

    # The engine's thread writes these, and then has `news` set.
    deltas: deque[tuple[int, Delta]] = field(default_factory=deque)  # With the part's index.
    done: bool = False
    error: ApiError | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> bool:
        """Wait for news. True if the call is done, so that `deltas` has all that it will get."""
        await self.news.wait()
        self.news.clear()
        if self.error:
            raise self.error
        return self.done
