"""The deltas of one prompt's samples, any of which its reader may stop."""

from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import replace
from typing import Any

from kvfork.arguments.checks import integer
from kvfork.client import inputs
from kvfork.outputs import Delta
from kvfork.params import SamplingParams


class _Stoppable:
    """The engine may be ahead of the reader. What it drew meanwhile is dropped here, so that a
    stopped sample is what had been read of it, whatever the load."""

    def __init__(self, params: Any) -> None:
        self._n = inputs.one_each(params, 1, SamplingParams)[0].n
        self._stopped = set[int]()
        self._confidences: dict[int, float | None] = {}

    def stop(self, index: int) -> None:
        """End one sample. Its next delta is empty, and has `finish_reason="abort"`."""
        self._stopped.add(integer("index", index, 0, self._n - 1))

    def _shown(self, delta: Delta) -> Delta | None:
        if delta.index not in self._stopped:
            self._confidences[delta.index] = delta.confidence
            return delta
        if not delta.finish_reason:
            return None
        empty: Any = {name: [] for name, value in vars(delta).items() if isinstance(value, list)}
        last = {"routed_experts": None, "confidence": self._confidences.get(delta.index)}
        return replace(delta, text="", finish_reason="abort", stop_reason=None, **empty | last)


class Stream(_Stoppable, Generator[Delta, None, None]):
    def __init__(
        self, params: Any, deltas: Callable[[set[int]], Generator[Delta, None, None]]
    ) -> None:
        super().__init__(params)
        self._deltas = deltas(self._stopped)

    def send(self, value: None) -> Delta:
        while not (shown := self._shown(next(self._deltas))):
            pass
        return shown

    def throw(self, *error: Any) -> Delta:
        return self._deltas.throw(*error)


class AsyncStream(_Stoppable, AsyncGenerator[Delta, None]):
    def __init__(
        self, params: Any, deltas: Callable[[set[int]], AsyncGenerator[Delta, None]]
    ) -> None:
        super().__init__(params)
        self._deltas = deltas(self._stopped)

    async def asend(self, value: None) -> Delta:
        while not (shown := self._shown(await anext(self._deltas))):
            pass
        return shown

    async def athrow(self, *error: Any) -> Delta:
        return await self._deltas.athrow(*error)

    async def aclose(self) -> None:
        await self._deltas.aclose()
