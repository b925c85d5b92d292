"""The processes of a sharded trainer. All gather each tensor, and the first speaks for them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, distributed

from kvfork.loading.weights.checks import is_sharded

T = TypeVar("T")


class Ranks:
    """With no shard among the tensors, it is this process alone."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._sharded = any(map(is_sharded, tensors))

    def on_first(self, action: Callable[[], T], gathers: Iterable[object] = ()) -> T:
        """Every rank gets its result or its error. `gathers` is an iterator that it reads."""
        if not self._sharded:
            return action()
        outcome: list[Any] = [None, None]
        if distributed.get_rank() == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        for gathered in gathers:  # After a failure too, or the other ranks would wait for ever.
            del gathered
        distributed.broadcast_object_list(outcome, src=0)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result
