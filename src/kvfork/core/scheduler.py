"""Continuous batching: which tokens run in the next step, and who gives way for them."""

from collections.abc import Iterable
from itertools import islice, takewhile

from kvfork.core.cache.eviction import Evictable, Groups, choose_cuts, group, unlist
from kvfork.core.cache.full import FullCache
from kvfork.core.cache.pool import BlockPool
from kvfork.core.cache.stems import Stems
from kvfork.core.fair_shares import SIZE_RATIO, FairShares
from kvfork.core.headroom import Headroom
from kvfork.core.sequence import Caller, Request, Sequence, Table
from kvfork.core.step import Chunk, Step


class Scheduler:
    """A sequence is idle, or part of a request: running, waiting or paused. Any may hold blocks.

    Its user loops over `schedule`, running the step, and `commit`. It then lengthens, forks,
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
        self.cache = FullCache(self.pool, block_size, share=share, prefix_cache=prefix_cache)
        self.shares = FairShares(num_blocks, max_batch_tokens)
        self.block_size = block_size
        self.max_batch_tokens = max_batch_tokens
        self.max_num_seqs = max_num_seqs or max_batch_tokens
        self.preemptions = 0
        self.tokens_computed = 0
        self.prefix_hit_tokens = 0
        self._headroom = Headroom(block_size)
        self._start_afresh()

    @property
    def busy(self) -> bool:
        return bool(self.shares.running or self.shares.waiting)

    def open(self, caller: Caller, width: int = 1) -> Request:
        """A new request, which is going to run `width` sequences."""
        return self.shares.open(caller, width)

    def close(self, request: Request) -> None:
        """End a request. The sequences that it still has become idle, and keep their blocks."""
        for sequence in list(request.sequences):
            self._leave(sequence)
            self._idle.add(sequence)
        self.shares.close(request)

    def add(self, sequence: Sequence, request: Request) -> None:
        """Have a new, idle or paused sequence run."""
        sequence.request, request.prompt = request, request.prompt or sequence.length
        request.sequences[sequence] = None
        decodes = sequence.length - sequence.computed == 1 and not sequence.claim
        if sequence.computed == sequence.length:  # It wants its last logits again.
            self.cache.truncate(sequence, sequence.reusable)
        if request.begun and decodes:
            unlist(sequence)
            self.shares.start(sequence, request)
        else:
            self._enqueue(sequence)
            self._stopped.add(sequence, first=True)

    def pause(self, sequence: Sequence) -> None:
        """Stop a sequence until it is added again. Only running sequences may take its blocks."""
        self._stop(sequence)
        self._stopped.add(sequence)

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence, in any state."""
        request, used = sequence.request, self.pool.used
        if request:
            self._headroom.observe(sequence, request)
            self._leave(sequence)
        self.rewind(sequence, 0)
        if request:
            request.blocks += self.pool.used - used

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """Only the first `tokens` of an idle sequence stay as they are."""
        self.cache.truncate(sequence, tokens)
        self._stems.shorten(sequence, tokens)
        self._idle.add(sequence) if tokens else unlist(sequence)

    def fork(
        self,
        parent: Sequence,
        children: list[Sequence],
        tokens: int,
        request: Request | None = None,
    ) -> None:
        """Give new sequences that begin with `tokens` of the parent's the cache of those.

        They are added to `request`, or else are idle.
        """
        used = self.pool.used
        for child in children:
            self.cache.fork(parent, child, min(parent.computed, tokens))
        self._stems.branch_out(parent, children, tokens)
        for child in children:
            self.add(child, request) if request else self._idle.add(child)
        if request:
            request.blocks += self.pool.used - used

    def gather(self, sequence: Sequence) -> None:
        """Have an idle sequence take the cache that relatives have computed for it."""
        if sequence.claim:
            self._stems.gather(sequence)
            self._idle.add(sequence)

    def schedule(self) -> Step:
        shares, chunks = self.shares, list[Chunk]()
        if shares.waiting and shares.running:
            self._let_in()
        order, share, preemptions = shares.order(), shares.step_share(), self.preemptions
        surplus: list[Sequence] = []
        if share:
            order = [s for request in shares.running for s in islice(request.running, share)]
            surplus = [s for r in shares.running for s in islice(r.running, share, None)]
        budget = self._continue(order, chunks, self.max_batch_tokens, preempt=True)
        # Admitting right after a preemption would hand the victim its blocks back.
        admitting = preemptions == self.preemptions
        if share:
            budget = self._admit_waiting(chunks, budget, share) if admitting else budget
            budget = self._continue(surplus, chunks, budget, preempt=False)
        if admitting and shares.waiting:
            self._admit_waiting(chunks, budget)
        copies, self.cache.copies = self.cache.copies, []
        return Step(copies, chunks)

    def commit(self, step: Step) -> None:
        """Record that the step ran."""
        tokens = 0
        for sequence, start, stop in step.chunks:
            sequence.computed = stop
            tokens += stop - start
            if sequence.builds:
                self._stems.settle(sequence)
        self.tokens_computed += tokens

    def drop_cache(self, sequences: list[Sequence]) -> None:
        """Free every block, given all live sequences; those that were running start again.

        It trusts none of the bookkeeping of blocks, so it also mends a step that was cut short.
        """
        queued = [
            s for s in sequences if s.request and (s.running or s.awaits or s in s.request.waiting)
        ]
        self.pool.clear()
        self.cache.copies = []
        self.shares.clear()
        self._start_afresh()
        for sequence in sequences:
            sequence.forget()
            if request := sequence.request:
                request.blocks = 0
                request.running.clear()
                request.waiting.clear()
        self._stems.reset(sequences)
        for sequence in queued:
            self._enqueue(sequence)

    def tables(self) -> list[Table]:
        """Every table that holds a block."""
        running = (sequence for sequence in self.shares.order() if sequence.num_blocks)
        return [*running, *self._stopped.tables(), *self._idle.tables()]

    def logical_blocks(self) -> int:
        """What the tables would take with no sharing."""
        reserved = sum(sequence.reserved for sequence in self.shares.order())
        return reserved + sum(table.num_blocks for table in self.tables())

    def check(self) -> None:
        """Assert the pool's invariants against every table."""
        tables, running = self.tables(), self.shares.order()
        assert len(set(tables)) == len(tables), "a sequence is in two states"
        for table in tables:
            assert len(self.cache.blocks(table)) == table.num_blocks
            assert 0 <= table.num_blocks * self.block_size - table.computed < self.block_size
        self._stems.check(tables)
        assert all(s.running and s.request and s in s.request.sequences for s in running)
        assert not any(s.running for request in self.shares.waiting for s in request.waiting)
        last_blocks = (table.last_block for table in tables if table.last_block is not None)
        self.pool.check(last_blocks, sum(sequence.reserved for sequence in running))

    def _start_afresh(self) -> None:
        self._idle = Evictable()  # Branches and stems, least recently used first.
        self._stopped = Evictable()  # Sequences that wait or are paused, the last to run first.
        self._stems = Stems(self.cache, self._idle, lambda one: self._enqueue(one, first=True))
        self._refused: dict[tuple[Sequence, bool], tuple[int, int, int]] = {}

    def _continue(
        self, sequences: list[Sequence], chunks: list[Chunk], budget: int, *, preempt: bool
    ) -> int:
        """Give running sequences a chunk each, in order. Returns the budget left."""
        size, refs, sealing = self.block_size, self.pool.refs, self.cache.prefix_cache
        seats, preemptions = self.max_num_seqs - len(chunks), self.preemptions if preempt else None
        growing: list[Chunk] = []
        for sequence in sequences:
            if not (budget and seats):
                break
            start, stop = sequence.computed, sequence.length
            # Most tokens land within a block of their own, and change no table.
            if (
                stop - start > 1
                or not start % size
                or refs[sequence.last_block] > 1  # type: ignore[index]
                or (sealing and not stop % size)
            ):
                if not (sequence.running and self._make_room(sequence, preemptions)):
                    continue
                stop = min(stop, start + budget)
                growing.append((sequence, start, stop))
            chunks.append((sequence, start, stop))
            budget -= stop - start
            seats -= 1
        if preemptions != self.preemptions:
            chunks[:] = [chunk for chunk in chunks if chunk[0].running]
        for sequence, _, stop in growing:  # Only now, when it is sure that they will be written.
            if sequence.running:
                self.cache.grow(sequence, stop)
        return budget

    def _make_room(self, sequence: Sequence, preemptions: int | None) -> bool:
        """Reserve a running sequence's blocks. False if it has had to give way, or must stall.

        `preemptions` is their count when the step began, or None if it may preempt nobody.
        """
        while not self._reserve(sequence, self._idle.by_block, self._stopped.by_block):
            if preemptions is None:
                return False
            self._preempt(self.shares.victim())
            if self.cache.share and self.preemptions == preemptions + 1:
                self._thin_out()
            if not sequence.running:
                return False
        return True

    def _thin_out(self) -> None:
        """Stop up to half of the samples, of those that only sharing has made room for.

        One at a time, each would grow on blocks taken from others, only to lose them in its turn.
        """
        shares = self.shares
        unshared = sum(sequence.num_blocks + 1 for sequence in shares.order())
        for _ in range(shares.rows // 2):
            victim = shares.victim()
            if unshared <= self.pool.capacity or not victim.request or victim.request.width == 1:
                break
            unshared -= victim.num_blocks + 1
            self._preempt(victim)

    def _admit_waiting(self, chunks: list[Chunk], budget: int, share: int | None = None) -> int:
        """Start waiting sequences in order, until one has no room. Returns the budget left."""
        waiting, at = self.shares.waiting, 0
        while at < len(waiting) and budget and len(chunks) < self.max_num_seqs:
            request = waiting[at]
            if share and len(request.running) >= share:
                at += 1
                continue
            sequence = next(iter(request.waiting))
            if self._admit(sequence, request):
                start, stop = sequence.computed, min(sequence.length, sequence.computed + budget)
                self.cache.grow(sequence, stop)
                chunks.append((sequence, start, stop))
                budget -= stop - start
            elif not sequence.awaits:
                break
        return budget

    def _let_in(self) -> None:
        """Start those that may take from running sequences, before these get their chunks."""
        shares = self.shares
        while shares.waiting:  # A request goes before those that rank after it.
            first = shares.waiting[0]
            if first.running or first.rank > shares.running[-1].rank:
                break
            later = takewhile(lambda other: other.rank > first.rank, reversed(shares.running))  # noqa: B023
            sequence = next(iter(first.waiting))
            victims = (s for other in later for s in reversed(other.running))
            if not (self._admit(sequence, first, victims) or sequence.awaits):
                break
        while self._refused and shares.waiting and (giant := shares.giant(0)):
            for request in shares.smallest_waiting():  # A small one goes before a giant's surplus.
                sequence = next(iter(request.waiting))
                need = self.cache.need(sequence)
                if giant.blocks - need > SIZE_RATIO * (request.blocks + need):
                    surplus = islice(reversed(giant.running), len(giant.running) - 1)
                    if self._admit(sequence, request, surplus) or sequence.awaits:
                        break
            else:
                return

    def _admit(
        self, sequence: Sequence, request: Request, victims: Iterable[Sequence] | None = None
    ) -> bool:
        """Reserve today's need: the tokens that it has, not those that it may draw."""
        pool, alone, attempt = self.pool, not self.shares.running, (sequence, victims is None)
        # Until one of these has risen, another try would walk the same blocks in vain.
        then = self._refused.get(attempt)
        if then and not alone and then[0] >= pool.available and then[1:] == self._changes():
            return False
        if sequence.stem and not self._stems.inherit(sequence):
            self.shares.dequeue(sequence, request)
            self._stopped.add(sequence)
            return False
        before, used = sequence.computed, pool.used
        unlist(sequence)
        if self.cache.prefix_cache:
            self.cache.take_hits(sequence)
        revived, headroom = pool.used - used, 0
        candidates: list[Groups] = [self._idle.by_block]
        if alone or victims is not None:
            candidates += [self._stopped.by_block, group(victims or ())]
        elif self.cache.share:
            spare = pool.available - self.cache.need(sequence)
            if spare < self._headroom.most(self.shares.width + request.width):
                headroom = self._headroom.blocks(sequence, request, self.shares.running)
        if not self._reserve(sequence, *candidates, headroom=headroom):
            if alone:
                raise RuntimeError(f"a sequence of {sequence.length} tokens does not fit the pool")
            if sequence.computed > before:
                self.cache.truncate(sequence, before - before % self.block_size)
            self._stopped.add(sequence)
            self._refused[attempt] = pool.available, *self._changes()
            return False
        request.blocks += revived
        sequence.hit_tokens += sequence.computed - before
        self.prefix_hit_tokens += sequence.computed - before
        self._refused.clear()
        self.shares.dequeue(sequence, request)
        self.shares.start(sequence, request)
        return True

    def _changes(self) -> tuple[int, int]:
        return self._idle.additions, self.shares.rows

    def _reserve(self, sequence: Sequence, *candidates: Groups, headroom: int = 0) -> bool:
        """Evict what makes room for the sequence's tokens and take that room, or do nothing."""
        pool, cache, request = self.pool, self.cache, sequence.request
        assert request
        used = pool.used
        if headroom or not cache.reserve(sequence):
            shortfall = cache.need(sequence) + headroom - pool.available
            if shortfall > 0:
                contested = sequence.last_block if cache.must_copy(sequence) else None
                cuts = choose_cuts(pool, candidates, shortfall, contested)
                if cuts is None:
                    return False
                if headroom:  # It is enough that this much could be evicted.
                    return self._reserve(sequence, *candidates)
                for table, lost in cuts.items():
                    self._cut(table, lost)
            used = pool.used
            reserved = cache.reserve(sequence)
            assert reserved
        request.blocks += pool.used - used
        return True

    def _cut(self, table: Table, lost: int) -> None:
        if isinstance(table, Sequence) and table.running:
            self._preempt(table)
        used = self.pool.used
        self.cache.truncate(table, (table.num_blocks - lost) * self.block_size)
        if isinstance(table, Sequence):
            self._stems.claim(table, self.block_size)
            if table.request:
                table.request.blocks += self.pool.used - used

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its blocks until others need them, and then loses only as many."""
        self.preemptions += 1
        self.pause(sequence)
        self._enqueue(sequence, first=True)

    def _enqueue(self, sequence: Sequence, *, first: bool = False) -> None:
        assert sequence.request
        self.shares.enqueue(sequence, sequence.request, self.cache.need(sequence), first=first)

    def _stop(self, sequence: Sequence) -> None:
        request = sequence.request
        assert request
        if sequence.running:
            self.shares.stop(sequence, request)
        elif sequence in request.waiting:
            self.shares.dequeue(sequence, request)
        if sequence.reserved:
            request.blocks -= sequence.reserved
            self.cache.unreserve(sequence)
        if sequence.builds or sequence.awaits:
            self._stems.withdraw(sequence)

    def _leave(self, sequence: Sequence) -> None:
        assert sequence.request
        self._stop(sequence)
        del sequence.request.sequences[sequence]
        sequence.request = None
