"""How relatives share tokens that had no cache when they forked, or that lost it since.

Stems form a tree, with sequences as its leaves. A table claims only the stem right above it, and
a stem with heirs claims the next, so no work here grows with the depth that has its cache.
"""

from collections.abc import Callable, Iterable, Iterator

from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.kv_cache.eviction import Evictable, unlist
from kvfork.scheduler.sequence import Link, Sequence, Stem, Table


class Stems:
    def __init__(self, cache: Cache, idle: Evictable, wake: Callable[[Sequence], None]) -> None:
        """`wake` hears of a sequence whose wait for a stem is over."""
        self._cache = cache
        self._idle = idle
        self._wake = wake

    def branch_out(self, parent: Sequence, children: list[Sequence], tokens: int) -> None:
        """Record that a parent and its children have their first `tokens` in common."""
        if parent.stem is None or tokens > parent.shared:
            stem = Stem()
            stem.stem, stem.shared, stem.claim = parent.stem, parent.shared, parent.claim
            parent.stem, parent.shared, parent.claim = stem, tokens, 0
            if parent.builds or (parent.running and parent.computed < tokens):
                above = parent.builds or []
                above[:1] = [link._replace(heir=stem) for link in above[:1]]
                parent.builds, stem.builder = [Link(parent, stem, tokens), *above], parent
        for child in children:
            child.stem, child.shared = parent.stem, tokens
        for sequence in (parent, *children):
            if sequence.computed < tokens:
                self.claim(sequence)
        if parent.stem and not parent.stem.heirs:
            self._renounce(parent.stem)

    def claim(self, sequence: Sequence, multiple: int = 1) -> None:
        """Make it an heir for what it lacks, rounded down to a `multiple` of tokens."""
        table: Table = sequence
        while table.stem and not table.claim:
            tokens = table.shared - table.shared % multiple
            if tokens <= max(sequence.computed, table.computed):
                return
            table.claim, table = tokens, table.stem
            table.heirs += 1

    def gather(self, sequence: Sequence, below: Stem | None = None) -> None:
        """Take the longest cache that a relative has left, if it beats the sequence's own."""
        best, most = None, sequence.computed
        for stem, tokens in _ancestors(sequence):
            if tokens <= most or stem is below:
                break
            if min(stem.computed, tokens) > most:
                best, most = stem, min(stem.computed, tokens)
            if stem.builder not in (None, sequence):  # It has taken what there is above.
                break
        if best:
            self._cache.fork(best, sequence, most)
        if sequence.claim <= sequence.computed:
            self._renounce(sequence)

    def inherit(self, sequence: Sequence) -> bool:
        """Gather, and take on the stems that nobody computes. False if it must await another."""
        self.gather(sequence)
        path = self._lacking(sequence) if sequence.claim else []
        if path and path[-1].stem.builder not in (None, sequence):
            sequence.awaits = path.pop().stem
            sequence.awaits.waiters[sequence] = None
        self._take_on(sequence, path)
        return sequence.awaits is None

    def settle(self, sequence: Sequence) -> None:
        """Leave the blocks of the stems that it has now computed, for their other heirs."""
        builds = sequence.builds
        while builds and builds[-1].tokens <= sequence.computed:
            heir, stem, tokens = builds.pop()
            if isinstance(heir, Stem):
                self._deposit(sequence, heir, tokens)
            elif heir.claim <= heir.computed:
                self._renounce(heir)
            self._deposit(sequence, stem, tokens)
            for waiter in stem.waiters if self._cache.share else ():
                self.gather(waiter)  # Now, since a stem is evicted sooner than those who wait.
            self._resign(stem)
        if not builds:
            sequence.builds = None

    def withdraw(self, sequence: Sequence) -> None:
        """It no longer computes or awaits any stem."""
        if sequence.awaits:
            del sequence.awaits.waiters[sequence]
            sequence.awaits = None
        self._take_on(sequence, [])

    def shorten(self, sequence: Sequence, tokens: int) -> None:
        """The idle sequence has at most `tokens` in common with its relatives from now on."""
        if tokens >= sequence.shared:
            return
        stem, old, claimed = sequence.stem if tokens else None, sequence.stem, sequence.claim
        sequence.shared = tokens
        while stem and stem.stem and stem.shared >= tokens:
            stem = stem.stem
        if claimed and stem:  # The stems that it leaves may have the only cache of its tokens.
            self.gather(sequence, below=stem)
            claimed = sequence.claim
        sequence.stem, sequence.claim = stem, 0
        if claimed and old:
            self.claim(sequence)  # First, so that stems which it still needs keep their cache.
            self._lose_heir(old)

    def reset(self, sequences: list[Sequence]) -> None:
        """Start again, in a pool that has been cleared."""
        for stem in _stems_of(sequences):
            stem.forget()
        for sequence in sequences:
            self.claim(sequence)

    def check(self, tables: list[Table]) -> None:
        for stem in {*_stems_of(tables), *(table for table in tables if isinstance(table, Stem))}:
            assert stem.heirs or not (stem.claim or stem.num_blocks), "a stem outlived its heirs"
            assert not 0 < stem.claim <= stem.computed, "a stem claims what it has"
            assert stem.builder or not stem.waiters, "a sequence awaits a stem that nobody computes"

    def _lacking(self, sequence: Sequence) -> list[Link]:
        """Claim the stems that it lacks, as far as one that another computes."""
        path: list[Link] = []
        heir: Table = sequence
        for stem, tokens in _ancestors(sequence):
            tokens = min(tokens, heir.claim or tokens)
            if tokens <= sequence.computed or (tokens <= heir.computed and not heir.claim):
                break
            if not heir.claim:
                heir.claim, stem.heirs = tokens, stem.heirs + 1
            path.append(Link(heir, stem, tokens))
            if stem.builder not in (None, sequence):
                break
            heir = stem
        return path

    def _take_on(self, sequence: Sequence, path: list[Link]) -> None:
        stems = {link.stem for link in path}
        for link in sequence.builds or ():
            if link.stem not in stems:
                self._resign(link.stem)
        for stem in stems:
            stem.builder = sequence
        sequence.builds = path or None

    def _resign(self, stem: Stem) -> None:
        waiters, stem.waiters, stem.builder = stem.waiters, {}, None
        for waiter in reversed(waiters):
            waiter.awaits = None
            self._wake(waiter)

    def _deposit(self, sequence: Sequence, stem: Stem, tokens: int) -> None:
        if stem.heirs and tokens > stem.computed:
            self._cache.fork(sequence, stem, tokens)
            self._idle.add(stem)
        if stem.claim <= stem.computed:
            self._renounce(stem)

    def _renounce(self, table: Table) -> None:
        if table.claim and table.stem:
            table.claim = 0
            self._lose_heir(table.stem)

    def _lose_heir(self, stem: Stem) -> None:
        stem.heirs -= 1
        while not stem.heirs:
            unlist(stem)
            self._cache.truncate(stem, 0)
            if not (stem.claim and stem.stem):
                return
            stem.claim, stem = 0, stem.stem
            stem.heirs -= 1


def _stems_of(tables: Iterable[Table]) -> set[Stem]:
    found: set[Stem] = set()
    for table in tables:
        while table.stem and table.stem not in found:
            table = table.stem
            found.add(table)
    return found


def _ancestors(sequence: Sequence) -> Iterator[tuple[Stem, int]]:
    """Each stem above it, nearest first, and how many of that one's tokens it may use."""
    table: Table = sequence
    tokens = sequence.reusable
    while table.stem:
        table, tokens = table.stem, min(tokens, table.shared)
        yield table, tokens
