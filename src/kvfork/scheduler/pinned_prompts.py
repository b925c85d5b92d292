"""Keeps a request's prompt resumable while its samples run, in a model with windows or states.

Samples share the prompt's blocks, but they leave its window and its state behind. One that is
evicted would then compute the whole prompt again.
"""

from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.kv_cache.eviction import Evictable, unlist
from kvfork.scheduler.sequence import Request, Table


class Guards:
    """A *guard* is a fork of the prompt. It costs memory, so it waits for the pool to fill."""

    def __init__(self, cache: Cache, stopped: Evictable) -> None:
        self.unguarded: dict[Request, None] = {}
        self._cache = cache
        self._stopped = stopped
        self._width = 0

    def offer(self, request: Request) -> None:
        """It has forked."""
        cache = self._cache
        if cache.sizes.bounded and cache.share and request.width > 1 and not request.guard:
            request.guard, self.unguarded[request] = Table(), None
            self._width += request.width

    def post(self) -> None:
        cache, sizes = self._cache, self._cache.sizes
        if cache.used + self._width * (sizes.whole_block + sizes.state) <= cache.capacity // 2:
            return
        for request in self.unguarded:
            guard, tokens = request.guard, request.prompt
            assert guard
            # A window can resume at a block's start, and then nobody has to copy a block for it.
            tokens -= tokens % cache.block_size if sizes.window else 0
            if sequence := next(iter(request.sequences), None):
                cache.fork(sequence, guard, min(tokens, sequence.computed))
            if guard.tip:
                guard.tip.ancestral = True
                self._stopped.add(guard)
        self.unguarded, self._width = {}, 0

    def dismiss(self, request: Request) -> None:
        if request in self.unguarded:
            del self.unguarded[request]
            self._width -= request.width
        if request.guard:
            unlist(request.guard)
            self._cache.truncate(request.guard, 0)
