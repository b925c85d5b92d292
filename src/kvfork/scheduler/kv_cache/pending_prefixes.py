"""How relatives share tokens that had no cache when they forked, or that lost it since.

Such tokens are a *pending prefix*. Prefixes form a tree, with sequences as its leaves. A table
claims only the one right above it, and one with waiters claims the next, so no work here grows with
the depth that has its cache.
"""

from collections.abc import Callable, Iterable, Iterator

from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.kv_cache.eviction import Evictable, unlist
from kvfork.scheduler.sequence import Link, PendingPrefix, Sequence, Table


class PendingPrefixes:
    def __init__(self, cache: Cache, idle: Evictable, wake: Callable[[Sequence], None]) -> None:
        """`wake` hears of a sequence whose wait for a prefix is over."""
        self._cache = cache
        self._idle = idle
        self._wake = wake

    def branch_out(self, parent: Sequence, children: list[Sequence], tokens: int) -> None:
        """Record that a parent and its children have their first `tokens` in common."""
        if parent.pending_prefix is None or tokens > parent.shared:
            prefix = PendingPrefix()
            prefix.pending_prefix, prefix.shared, prefix.claim = (
                parent.pending_prefix,
                parent.shared,
                parent.claim,
            )
            parent.pending_prefix, parent.shared, parent.claim = prefix, tokens, 0
            if parent.builds or (parent.running and parent.computed < tokens):
                above = parent.builds or []
                above[:1] = [link._replace(waiter=prefix) for link in above[:1]]
                parent.builds, prefix.builder = [Link(parent, prefix, tokens), *above], parent
        for child in children:
            child.pending_prefix, child.shared = parent.pending_prefix, tokens
        for sequence in (parent, *children):
            if sequence.computed < tokens:
                self.claim(sequence)
        if parent.pending_prefix and not parent.pending_prefix.waiters:
            self._renounce(parent.pending_prefix)

    def claim(self, sequence: Sequence, multiple: int = 1) -> None:
        """Make it a waiter for what it lacks, rounded down to a `multiple` of tokens."""
        table: Table = sequence
        while table.pending_prefix and not table.claim:
            tokens = table.shared - table.shared % multiple
            if tokens <= max(sequence.computed, table.computed):
                return
            table.claim, table = tokens, table.pending_prefix
            table.waiters += 1

    def gather(self, sequence: Sequence, below: PendingPrefix | None = None) -> None:
        """Take the longest cache that a relative has left, if it beats the sequence's own."""
        best, most = None, sequence.computed
        for prefix, tokens in _ancestors(sequence):
            if tokens <= most or prefix is below:
                break
            if min(prefix.computed, tokens) > most:
                best, most = prefix, min(prefix.computed, tokens)
            if prefix.builder not in (None, sequence):  # It has taken what there is above.
                break
        if best:
            self._cache.fork(best, sequence, most)
        if sequence.claim <= sequence.computed:
            self._renounce(sequence)

    def inherit(self, sequence: Sequence) -> bool:
        """Gather, and take on the prefixes that nobody computes. False if it must await another."""
        self.gather(sequence)
        path = self._lacking(sequence) if sequence.claim else []
        if path and path[-1].prefix.builder not in (None, sequence):
            sequence.awaits = path.pop().prefix
            sequence.awaits.blocked[sequence] = None
        self._take_on(sequence, path)
        return sequence.awaits is None

    def settle(self, sequence: Sequence) -> None:
        """Leave the blocks of the prefixes that it has now computed, for their other waiters."""
        builds = sequence.builds
        while builds and builds[-1].tokens <= sequence.computed:
            waiter, prefix, tokens = builds.pop()
            if isinstance(waiter, PendingPrefix):
                self._deposit(sequence, waiter, tokens)
            elif waiter.claim <= waiter.computed:
                self._renounce(waiter)
            self._deposit(sequence, prefix, tokens)
            for other in prefix.blocked if self._cache.share else ():
                self.gather(other)  # Now, since a prefix is evicted sooner than those who wait.
            self._resign(prefix)
        if not builds:
            sequence.builds = None

    def withdraw(self, sequence: Sequence) -> None:
        """It no longer computes or awaits any prefix."""
        if sequence.awaits:
            del sequence.awaits.blocked[sequence]
            sequence.awaits = None
        self._take_on(sequence, [])

    def shorten(self, sequence: Sequence, tokens: int) -> None:
        """The idle sequence has at most `tokens` in common with its relatives from now on."""
        if tokens >= sequence.shared:
            return
        prefix, old, claimed = (
            sequence.pending_prefix if tokens else None,
            sequence.pending_prefix,
            sequence.claim,
        )
        sequence.shared = tokens
        while prefix and prefix.pending_prefix and prefix.shared >= tokens:
            prefix = prefix.pending_prefix
        if claimed and prefix:  # The prefixes that it leaves may have the only cache of its tokens.
            self.gather(sequence, below=prefix)
            claimed = sequence.claim
        sequence.pending_prefix, sequence.claim = prefix, 0
        if claimed and old:
            self.claim(sequence)  # First, so that prefixes which it still needs keep their cache.
            self._lose_waiter(old)

    def reset(self, sequences: list[Sequence]) -> None:
        """Start again, in a pool that has been cleared."""
        for prefix in _prefixes_of(sequences):
            prefix.forget()
        for sequence in sequences:
            self.claim(sequence)

    def check(self, tables: list[Table]) -> None:
        for prefix in {
            *_prefixes_of(tables),
            *(table for table in tables if isinstance(table, PendingPrefix)),
        }:
            assert prefix.waiters or not (prefix.claim or prefix.num_blocks), (
                "a prefix outlived its waiters"
            )
            assert not 0 < prefix.claim <= prefix.computed, "a prefix claims what it has"
            assert prefix.builder or not prefix.blocked, (
                "a sequence awaits a prefix that nobody computes"
            )

    def _lacking(self, sequence: Sequence) -> list[Link]:
        """Claim the prefixes that it lacks, as far as one that another computes."""
        path: list[Link] = []
        waiter: Table = sequence
        for prefix, tokens in _ancestors(sequence):
            tokens = min(tokens, waiter.claim or tokens)
            if tokens <= sequence.computed or (tokens <= waiter.computed and not waiter.claim):
                break
            if not waiter.claim:
                waiter.claim, prefix.waiters = tokens, prefix.waiters + 1
            path.append(Link(waiter, prefix, tokens))
            if prefix.builder not in (None, sequence):
                break
            waiter = prefix
        return path

    def _take_on(self, sequence: Sequence, path: list[Link]) -> None:
        taken = {link.prefix for link in path}
        for link in sequence.builds or ():
            if link.prefix not in taken:
                self._resign(link.prefix)
        for prefix in taken:
            prefix.builder = sequence
        sequence.builds = path or None

    def _resign(self, prefix: PendingPrefix) -> None:
        blocked, prefix.blocked, prefix.builder = prefix.blocked, {}, None
        for other in reversed(blocked):
            other.awaits = None
            self._wake(other)

    def _deposit(self, sequence: Sequence, prefix: PendingPrefix, tokens: int) -> None:
        if prefix.waiters and tokens > prefix.computed:
            self._cache.fork(sequence, prefix, tokens)
            self._idle.add(prefix)
        if prefix.claim <= prefix.computed:
            self._renounce(prefix)

    def _renounce(self, table: Table) -> None:
        if table.claim and table.pending_prefix:
            table.claim = 0
            self._lose_waiter(table.pending_prefix)

    def _lose_waiter(self, prefix: PendingPrefix) -> None:
        prefix.waiters -= 1
        while not prefix.waiters:
            unlist(prefix)
            self._cache.truncate(prefix, 0)
            if not (prefix.claim and prefix.pending_prefix):
                return
            prefix.claim, prefix = 0, prefix.pending_prefix
            prefix.waiters -= 1


def _prefixes_of(tables: Iterable[Table]) -> set[PendingPrefix]:
    found: set[PendingPrefix] = set()
    for table in tables:
        while table.pending_prefix and table.pending_prefix not in found:
            table = table.pending_prefix
            found.add(table)
    return found


def _ancestors(sequence: Sequence) -> Iterator[tuple[PendingPrefix, int]]:
    """Each prefix above it, nearest first, and how many of that one's tokens it may use."""
    table: Table = sequence
    tokens = sequence.reusable
    while table.pending_prefix:
        table, tokens = table.pending_prefix, min(tokens, table.shared)
        yield table, tokens
