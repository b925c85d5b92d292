"""Keeps a request's prompt resumable while its samples run, in a model with windows or states.

Samples share the prompt's blocks, but they leave its window and its state behind. One that is
evicted would then compute the whole prompt again.
"""

from collections.abc import Mapping

from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.kv_cache.eviction import Evictable, unlist
from kvfork.scheduler.sequence import Request, Sequence, Table


class PinnedPrompts:
    """Each is a fork of a prompt. It costs memory, so it is made only as the pool fills."""

    def __init__(self, cache: Cache, stopped: Evictable) -> None:
        self.unpinned: dict[Request, None] = {}
        self._cache = cache
        self._stopped = stopped
        self._width = 0

    def offer(self, request: Request) -> None:
        """It has forked."""
        cache = self._cache
        if cache.sizes.hybrid and cache.share and request.width > 1 and not request.pinned_prompt:
            request.pinned_prompt, self.unpinned[request] = Table(), None
            self._width += request.width

    def pin(self, drafted: Mapping[Sequence, int]) -> None:
        """Drafts do not count as filling the pool: see `Allocator.drafted`."""
        cache, sizes, used = self._cache, self._cache.sizes, self._cache.used
        for one in drafted:
            used -= (one.num_blocks - drafted[one]) * sizes.whole_block + one.drafts * sizes.state
        if used + self._width * (sizes.whole_block + sizes.state) <= cache.capacity // 2:
            return
        for request in self.unpinned:
            pinned_prompt, tokens = request.pinned_prompt, request.prompt_length
            assert pinned_prompt
            # A window can resume at a block's start, and then nobody has to copy a block for it.
            tokens -= tokens % cache.block_size if sizes.window else 0
            # A table that has drafts does not end where its tokens do.
            sources = (one for one in request.sequences if not one.drafts or one.computed > tokens)
            if sequence := next(sources, None):
                cache.fork(sequence, pinned_prompt, min(tokens, sequence.computed))
            if pinned_prompt.checkpoint:
                pinned_prompt.checkpoint.ancestral = True
                self._stopped.add(pinned_prompt)
        self.unpinned, self._width = {}, 0

    def dismiss(self, request: Request) -> None:
        if request in self.unpinned:
            del self.unpinned[request]
            self._width -= request.width
        if request.pinned_prompt:
            unlist(request.pinned_prompt)
            self._cache.truncate(request.pinned_prompt, 0)
