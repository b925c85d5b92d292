"""Continuous batching: which tokens run in the next step, and who gives way for them."""

from collections import OrderedDict
from collections.abc import Iterator

from kvfork.core.pool import BlockPool
from kvfork.core.sequence import Sequence, Stem, Table
from kvfork.core.stems import Stems
from kvfork.core.step import Chunk, Step
from kvfork.core.tables import Tables


class Scheduler:
    """A sequence is waiting, running or idle, and may hold blocks in each state.

    The caller loops over `schedule`, running the step, and `commit`. It then lengthens, forks,
    pauses or releases each sequence whose tokens are all computed. It adds only sequences that
    fit the pool alone, and those always finish.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        max_batch_tokens: int,
        *,
        share: bool = True,
        prefix_cache: bool = True,
        max_num_seqs: int | None = None,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.tables = Tables(self.pool, block_size, share=share)
        self.block_size = block_size
        self.max_batch_tokens = max_batch_tokens
        self.max_num_seqs = max_num_seqs or max_batch_tokens
        self.prefix_cache = prefix_cache and share
        self.preemptions = 0
        self.tokens_computed = 0
        self.prefix_hit_tokens = 0
        self._stems = Stems(self.tables)
        self._running: list[Sequence] = []  # Oldest first.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._idle: OrderedDict[Sequence, None] = OrderedDict()  # Least recently used first.
        # Forks and exits reach `_running` once per step, rather than once each.
        self._born: dict[Sequence, list[Sequence]] = {}
        self._stale = False

    @property
    def busy(self) -> bool:
        self._refresh()
        return bool(self._running or self._waiting)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        """Queue a new or an idle sequence."""
        self._idle.pop(sequence, None)
        self._waiting[sequence] = None

    def pause(self, sequence: Sequence) -> None:
        """Make a sequence idle: it keeps its blocks until others need them."""
        self._withdraw(sequence)
        self._idle[sequence] = None

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence, in any state."""
        self._withdraw(sequence)
        self.rewind(sequence, 0)

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """Only the first `tokens` of a sequence that is not running stay as they are."""
        self.tables.truncate(sequence, tokens)
        self._stems.shorten(sequence, tokens)

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """Give new sequences, equal to `parent` before its last token, its cache and its turn."""
        if not parent.running:
            self.gather(parent)
        for child in children:
            self.tables.fork(parent, child, parent.computed)
            child.running = parent.running and child.computed == parent.computed
            if not parent.running:
                self._idle[child] = None
        self._stems.branch_out(parent, children, parent.length - 1)
        if parent.running:
            self._born.setdefault(parent, []).extend(c for c in children if c.running)
            self._stale = True
            self._requeue([child for child in children if not child.running])

    def gather(self, sequence: Sequence) -> None:
        """Have an idle sequence take the cache that relatives have computed for it."""
        if sequence.claims:
            self._stems.inherit(sequence)
            self._idle[sequence] = None

    def schedule(self) -> Step:
        self._refresh()
        chunks: list[Chunk] = []
        preemptions = self.preemptions
        budget = self._continue_running(chunks)
        # Admitting right after a preemption would hand the victim its blocks back.
        if budget and self._waiting and preemptions == self.preemptions:
            self._admit_waiting(chunks, budget)
        copies, self.tables.copies = self.tables.copies, []
        return Step(copies, chunks)

    def commit(self, step: Step) -> None:
        """Record that the step ran."""
        tokens = 0
        for sequence, start, stop in step.chunks:
            sequence.computed = stop
            tokens += stop - start
            if sequence.claims:
                self._stems.settle(sequence)
        self.tokens_computed += tokens

    def drop_cache(self, sequences: list[Sequence]) -> None:
        """Free every block, given all live sequences; those that were running start again.

        It trusts none of the bookkeeping, so it also mends a step or a fork that was cut short.
        """
        queued = [s for s in sequences if s.running or s in self._waiting]
        stems = {stem for sequence in sequences for stem, _ in sequence.lineage}
        self.pool.clear()
        self.tables.copies = []
        self._stems = Stems(self.tables)
        self._running, self._born, self._idle = [], {}, OrderedDict()
        self._waiting = OrderedDict.fromkeys(queued)
        for stem in stems:
            Stem.__init__(stem)
        for sequence in sequences:
            Table.__init__(sequence)
            sequence.running, sequence.claims = False, {}
            self._stems.claim(sequence)

    def check(self) -> None:
        """Assert the pool's invariants against every table."""
        self._refresh()
        tables: list[Table] = [*self._running, *self._waiting, *self._idle, *self._stems.holding]
        assert len(set(tables)) == len(tables), "a sequence is in two states"
        assert all(t.computed <= len(t.blocks) * self.block_size for t in tables)
        assert all(stem.heirs for stem in self._stems.holding), "a stem outlived its heirs"
        self.pool.check(table.blocks for table in tables)

    def _continue_running(self, chunks: list[Chunk]) -> int:
        """Give each running sequence a chunk, oldest first. Returns the budget left."""
        budget, size, refs = self.max_batch_tokens, self.block_size, self.pool.refs
        seats, sealing = self.max_num_seqs, self.prefix_cache
        for sequence in self._running:  # Preemption shortens the list from its end.
            start, stop, blocks = sequence.computed, sequence.length, sequence.blocks
            # Most tokens land in a block of their own, and skip the call.
            needs_room = stop > len(blocks) * size or refs[blocks[start // size]] > 1
            if needs_room and not self._make_room(sequence):
                break
            if stop - start > budget:
                stop = start + budget
            chunks.append((sequence, start, stop))
            if sealing and stop // size > start // size:
                self.tables.seal(sequence, start, stop)
            budget -= stop - start
            seats -= 1
            if not (budget and seats):
                return 0
        return budget

    def _admit_waiting(self, chunks: list[Chunk], budget: int) -> None:
        # A relative is computing these stems; their other heirs inherit them a step later.
        growing = {stem for sequence, _, _ in chunks for stem in sequence.claims}
        admitted = []
        for sequence in self._waiting:
            if sequence.claims:
                self._stems.inherit(sequence)
                if not growing.isdisjoint(sequence.claims):
                    continue
            if not self._admit(sequence):
                break
            admitted.append(sequence)
            self._running.append(sequence)
            sequence.running = True
            growing.update(sequence.claims)
            start, stop = sequence.computed, min(sequence.length, sequence.computed + budget)
            chunks.append((sequence, start, stop))
            if self.prefix_cache:  # Sealed before they are written, for hits in this very step.
                self.tables.seal(sequence, start, stop)
            budget -= stop - start
            if not budget or len(chunks) == self.max_num_seqs:
                break
        for sequence in admitted:
            del self._waiting[sequence]

    def _admit(self, sequence: Sequence) -> bool:
        """Reserve today's need: the tokens that it has, not those that it may draw."""
        before = sequence.computed
        found = self.tables.match(sequence) if self.prefix_cache else []
        if found:
            self.tables.attach(sequence, found)
        if not self._reserve(sequence, oldest=not self._running):
            if found:
                self.tables.truncate(sequence, before - before % self.block_size)
            return False
        sequence.hit_tokens += sequence.computed - before
        self.prefix_hit_tokens += sequence.computed - before
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until `sequence` has its blocks. False if that was itself."""
        while not self._reserve(sequence, oldest=len(self._running) == 1):
            victim = self._running.pop()
            victim.running = False
            self.preemptions += 1
            self.tables.trim(victim)
            self._stems.claim(victim, self.block_size)
            self._requeue([victim])
            if victim is sequence:
                return False
        return True

    def _reserve(self, sequence: Sequence, *, oldest: bool) -> bool:
        if self.tables.reserve(sequence):
            return True
        if any(self.tables.reserve(sequence) for _ in self._evictions(sequence, oldest=oldest)):
            return True
        if oldest:
            raise RuntimeError(f"a sequence of {sequence.length} tokens does not fit the pool")
        return False

    def _evictions(self, needy: Sequence, *, oldest: bool) -> Iterator[None]:
        """Take blocks from one table that is not running at a time, the cheapest loss first."""
        while self._idle:
            self._evict(self._idle.popitem(last=False)[0])
            yield
        for stem in self._stems.holding:
            self.tables.trim(stem)
            yield
        if oldest:  # It must go on, or nothing ever would.
            holders = [s for s in reversed(self._waiting) if s.blocks and s is not needy]
            for sequence in holders:
                self.tables.trim(sequence)
                self._stems.claim(sequence, self.block_size)
                yield
            for sequence in holders:
                self._evict(sequence)
                yield
            for stem in self._stems.holding:
                self.tables.truncate(stem, 0)
                yield

    def _evict(self, sequence: Sequence) -> None:
        self.tables.truncate(sequence, 0)
        self._stems.claim(sequence, self.block_size)

    def _requeue(self, sequences: list[Sequence]) -> None:
        for sequence in reversed(sequences):
            self._waiting[sequence] = None
            self._waiting.move_to_end(sequence, last=False)

    def _withdraw(self, sequence: Sequence) -> None:
        if sequence.running:
            sequence.running, self._stale = False, True
        else:
            self._waiting.pop(sequence, None)
            self._idle.pop(sequence, None)

    def _refresh(self) -> None:
        if self._stale:
            running, born = self._running, self._born
            if born:
                running = [s for parent in running for s in (parent, *born.get(parent, ()))]
            self._running = [sequence for sequence in running if sequence.running]
            self._born, self._stale = {}, False
