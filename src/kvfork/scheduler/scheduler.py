"""Continuous batching: which tokens run in the next step, and who gives way for them."""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from kvfork.scheduler.admission import Admission
from kvfork.scheduler.allocator import Allocator
from kvfork.scheduler.fair_shares import FairShares
from kvfork.scheduler.kinds import CacheBytes
from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.kv_cache.coordinator import Coordinator
from kvfork.scheduler.kv_cache.eviction import unlist
from kvfork.scheduler.kv_cache.full import FullCache
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.schedule import Chunk, Propose, Room, Schedule
from kvfork.scheduler.sequence import Caller, Counted, Request, Sequence, Table
from kvfork.scheduler.shared_runs import RunFinder, SharedRuns

_NO_CHUNK = Sequence(0), 0, 0


class IdleUsage(NamedTuple):
    blocks: int
    logical_blocks: int
    bytes: int
    states: int


class Scheduler:
    """A sequence is idle, or part of a request: running, waiting or paused. Any may hold blocks.

    Its user loops over `schedule`, running the step, and `commit`. It then lengthens, forks,
    pauses or releases each sequence whose tokens are all computed. It adds only sequences that
    fit the pool alone, and those always finish.

    A device runs steps in order, so a step may be committed as soon as it is launched, and the next
    scheduled before its tokens are known: see `Sequence.in_flight`. One that has run drafts sits
    steps out until `accept` says how many of them were right.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        max_batch_tokens: int,
        *,
        sizes: CacheBytes | None = None,
        share: bool = True,
        prefix_cache: bool = True,
        max_num_seqs: int | None = None,
    ) -> None:
        sizes, policy = sizes or CacheBytes(), {"share": share, "prefix_cache": prefix_cache}
        self.cache: Cache = (
            Coordinator(num_blocks, block_size, sizes, max_batch_tokens=max_batch_tokens, **policy)
            if sizes.hybrid
            else FullCache(BlockPool(num_blocks), block_size, sizes, **policy)
        )
        self.pool = self.cache.pool
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.max_batch_tokens = max_batch_tokens
        self.max_num_seqs = min(max_num_seqs or max_batch_tokens, max_batch_tokens)
        self.shares = FairShares(self.cache.capacity, self.max_num_seqs)
        self.tokens_computed = self.tokens_drafted = self.tokens_accepted = 0
        self._allocator = Allocator(self.cache, self.shares)
        self._admission = Admission(self.cache, self.shares, self._allocator)
        self._runs = RunFinder(self.cache)

    @property
    def preemptions(self) -> int:
        return self._allocator.preemptions

    @property
    def prefix_hit_tokens(self) -> int:
        return self._admission.prefix_hit_tokens

    @property
    def busy(self) -> bool:
        return bool(self.shares.running or self.shares.waiting or self._allocator.deferred)

    def open(self, request: Request, caller: Caller) -> Request:
        self.shares.open(request, caller)
        return request

    def close(self, request: Request) -> None:
        """End a request. The sequences that it still has become idle, and keep their blocks."""
        for sequence in list(request.sequences):
            self.remove(sequence)
        self._allocator.pinned_prompts.dismiss(request)
        self.shares.close(request)

    def add(self, sequence: Sequence, request: Request) -> None:
        """Have a new, idle or paused sequence run."""
        sequence.request, request.prompt_length = request, request.prompt_length or sequence.length
        request.sequences[sequence] = None
        decodes = sequence.length - sequence.computed == 1 and not sequence.claim
        if sequence.computed == sequence.length:  # It wants its last logits again.
            self.cache.truncate(sequence, sequence.reusable)
            self._claim_if_short(sequence, sequence.reusable)
        if request.begun and decodes:
            unlist(sequence)
            self.shares.start(sequence, request)
        else:
            self._allocator.enqueue(sequence)
            self._allocator.stopped.add(sequence, first=True)

    def pause(self, sequence: Sequence) -> None:
        """Stop a sequence until it is added again. Only running sequences may take its blocks."""
        self._allocator.stop(sequence)
        self._allocator.stopped.add(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Have a running sequence wait for its turn again."""
        self._allocator.preempt(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of its request. It becomes idle, and keeps its blocks."""
        self._leave(sequence)
        self._allocator.idle.add(sequence)

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence, in any state."""
        request, used = sequence.request, self.cache.used
        if request:
            self._admission.headroom.observe(sequence, request)
            self._leave(sequence)
        self.rewind(sequence, 0)
        if request:
            request.held += self.cache.used - used

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """Only the first `tokens` of an idle sequence stay as they are."""
        wanted = min(tokens, sequence.computed)
        self.cache.truncate(sequence, tokens)
        self._allocator.pending_prefixes.shorten(sequence, tokens)
        self._claim_if_short(sequence, wanted)
        if tokens:
            self._allocator.idle.add(sequence)
        else:
            unlist(sequence)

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
        if parent.drafts:
            self._allocator.trim([(parent, 0)])
        used, source = self.cache.used, parent
        for child in children:
            self.cache.fork(source, child, min(source.computed, tokens))
            source = child if self.cache.share else parent  # It has found where they can resume.
        self._allocator.pending_prefixes.branch_out(parent, children, tokens)
        for child in children:
            if request:
                self.add(child, request)
            else:
                self._allocator.idle.add(child)
        if request:
            request.held += self.cache.used - used
            self._allocator.pinned_prompts.offer(request)

    def restore(
        self, sequence: Sequence, last: int | None, shared: int, tokens: int, known: int
    ) -> bool:
        """Give a new idle sequence room for a cache that the caller writes: see `Cache.restore`."""
        restored = self.cache.restore(sequence, last, shared, tokens, known)
        self._allocator.idle.add(sequence)
        return restored

    def share(self, source: Table, sequence: Sequence) -> None:
        """Give a new idle sequence all the cache of one with the same tokens."""
        self.cache.fork(source, sequence, source.computed)
        self._allocator.idle.add(sequence)

    def gather(self, sequence: Sequence) -> None:
        """Have an idle sequence take the cache that relatives have computed for it."""
        if sequence.claim:
            self._allocator.pending_prefixes.gather(sequence)
            self._allocator.idle.add(sequence)

    def schedule(self, absent: Collection[Caller] = (), propose: Propose | None = None) -> Schedule:
        """It has no chunks if all wait for tokens in flight, or their callers are `absent`."""
        shares, chunks = self.shares, list[Chunk]()
        if self._allocator.deferred:
            self._allocator.enqueue_deferred()
        if self._allocator.pinned_prompts.unpinned:
            self._allocator.pinned_prompts.pin(self._allocator.drafted)
        if shares.waiting and shares.running:
            self._admission.admit_by_rank(absent)
            self._admission.admit_by_size(absent)
        order, share, preemptions = shares.order(), shares.step_share(), self._allocator.preemptions
        surplus: list[Sequence] = []
        if share:
            order = [s for request in shares.running for s in islice(request.running, share)]
            surplus = [s for r in shares.running for s in islice(r.running, share, None)]
        if absent:
            order, surplus = (
                [s for s in some if s.request and s.request.caller not in absent]
                for some in (order, surplus)
            )
        budget = self._continue(order, chunks, self.max_batch_tokens, preempt=True)
        # Admitting right after a preemption would hand the victim its blocks back.
        admitting = preemptions == self._allocator.preemptions
        if share:
            budget = self._admit_waiting(chunks, budget, absent, share) if admitting else budget
            budget = self._continue(surplus, chunks, budget, preempt=False)
        if admitting and shares.waiting:
            budget = self._admit_waiting(chunks, budget, absent)
        if propose:
            room = Room(self.max_batch_tokens - budget, budget, bool(shares.waiting))
            if drafts := propose(chunks, room):
                self._add_drafts(chunks, drafts)
        return self.cache.make_schedule(chunks)

    def shared_runs(self, schedule: Schedule) -> SharedRuns:
        """Of the latest schedule. Only a runner that attends pays for finding them."""
        return self._runs.find(schedule.chunks)

    def commit(self, schedule: Schedule) -> None:
        """Record that the step ran."""
        tokens, builders = 0, []
        for sequence, start, stop in schedule.chunks:
            sequence.computed = stop - sequence.drafts
            tokens += sequence.computed - start
            if sequence.builds:
                builders.append(sequence)
        self.cache.commit()
        for sequence in builders:
            self._allocator.pending_prefixes.settle(sequence)
        self.cache.slide()
        self.tokens_computed += tokens

    def accept(self, accepted: Counted) -> None:
        """Each has that many of its drafts among its tokens by now, and is trimmed of the rest."""
        accepted = [pair for pair in accepted if pair[0].drafts]  # Or else their room was wanted.
        self._allocator.trim(accepted)
        for sequence, count in accepted:
            sequence.request.tokens_accepted += count  # type: ignore[union-attr]
            self.tokens_accepted += count
            self.tokens_computed += count

    def drop_cache(self, sequences: list[Sequence]) -> None:
        """Free every block, given all live sequences; those that were running start again.

        It trusts none of the bookkeeping of blocks, so it also mends a step that was cut short.
        """
        deferred = self._allocator.deferred
        queued = [
            s
            for s in sequences
            if s.request and (s.running or s.awaits or s in s.request.waiting or s in deferred)
        ]
        self.cache.clear()
        self._runs = RunFinder(self.cache)
        self.shares.clear()
        self._allocator.clear()
        for sequence in sequences:
            sequence.forget()
            if request := sequence.request:
                request.held, request.pinned_prompt = 0, None
                request.running.clear()
                request.waiting.clear()
        self._allocator.pending_prefixes.reset(sequences)
        for sequence in queued:
            self._allocator.enqueue(sequence)

    def tables(self) -> list[Table]:
        """Every table that holds a block."""
        running = (sequence for sequence in self.shares.order() if sequence.num_blocks)
        return [*running, *self._allocator.stopped.tables(), *self._allocator.idle.tables()]

    def logical_blocks(self) -> int:
        """What the tables would take with no sharing."""
        reserved = sum(sequence.reserved for sequence in self.shares.order())
        return reserved + sum(table.num_blocks for table in self.tables())

    def idle_usage(self) -> IdleUsage:
        """What idle sequences hold, and no request does."""
        idle, sizes = self._allocator.idle, self.cache.sizes
        blocks, parts = self.cache.held_only_by(idle.groups)
        size = blocks * sizes.block + (parts * sizes.of(sizes.hybrid) if sizes.hybrid else 0)
        logical = sum(table.num_blocks for table in idle.tables())
        return IdleUsage(blocks, logical, size, parts if sizes.state else 0)

    def check(self) -> None:
        """Assert the pool's invariants against every table."""
        tables, running = self.tables(), self.shares.order()
        assert len(set(tables)) == len(tables), "a sequence is in two states"
        self._allocator.pending_prefixes.check(tables)
        assert all(s.running and s.request and s in s.request.sequences for s in running)
        assert not any(s.running for request in self.shares.waiting for s in request.waiting)
        assert self._allocator.drafted.keys() == {one for one in running if one.drafts}
        self.cache.check(tables, running)

    def _continue(
        self, sequences: list[Sequence], chunks: list[Chunk], budget: int, *, preempt: bool
    ) -> int:
        """Give running sequences a chunk each, in order. Returns the budget left."""
        cache, size = self.cache, self.block_size
        refs, indexed = self.pool.refs, self.pool.index.keys
        hybrid, recurrent, growing = cache.sizes.hybrid, cache.sizes.state, list[Chunk]()
        preemptions = self._allocator.preemptions if preempt else None
        count, seats = len(chunks), min(self.max_num_seqs, len(chunks) + len(sequences))
        chunks += [_NO_CHUNK] * (seats - count)  # Filling a list is quicker than growing it.
        for sequence in sequences:
            if not budget or count == seats:
                break
            start, stop, last = sequence.computed, sequence.length, sequence.last_block
            # One that may have ended keeps its state, which takes the longer way.
            decodes = stop - start == 1 and not (
                hybrid
                and (
                    not (sequence.checkpoint and sequence.checkpoint.writable)
                    or (recurrent and sequence.rewinds and sequence.in_flight)
                )
            )
            # Most tokens land within a block of their own, and change no table.
            if not (decodes and start % size) or refs[last] > 1 or last in indexed:  # type: ignore[index]
                if start == stop or not sequence.running:  # It waits for its token, or for room.
                    continue
                simple = decodes and start and not (start % size or sequence.reserved)
                if simple and cache.reserve_block(sequence):
                    sequence.request.held += cache.sizes.whole_block  # type: ignore[union-attr]
                elif self._allocator.make_room(sequence, preemptions):
                    stop = min(cache.reach(sequence), start + budget)
                else:
                    continue
                growing += [(sequence, start, stop)]
            chunks[count] = sequence, start, stop
            budget -= stop - start
            count += 1
        del chunks[count:]
        if preemptions != self._allocator.preemptions:
            chunks[:] = [chunk for chunk in chunks if chunk[0].running]
        for sequence, _, stop in growing:  # Only now, when it is sure that they will be written.
            if sequence.running:
                self.cache.grow(sequence, stop)
        return budget

    def _admit_waiting(
        self, chunks: list[Chunk], budget: int, absent: Collection[Caller], share: int | None = None
    ) -> int:
        """Start waiting sequences in order, until one has no room. Returns the budget left."""
        waiting, at = self.shares.waiting, 0
        while at < len(waiting) and budget and len(chunks) < self.max_num_seqs:
            request = waiting[at]
            if (share and len(request.running) >= share) or request.caller in absent:
                at += 1
                continue
            sequence = next(iter(request.waiting))
            if self._admission.admit(sequence, request):
                start = sequence.computed
                stop = min(self.cache.reach(sequence), start + budget)
                self.cache.grow(sequence, stop)
                chunks.append((sequence, start, stop))
                budget -= stop - start
            elif not sequence.awaits:
                break
        return budget

    def _add_drafts(self, chunks: list[Chunk], drafts: list[tuple[int, int]]) -> None:
        # Relatives take the table of one that builds a prefix as soon as the step is committed.
        wanted = [(chunks[at][0], most) for at, most in drafts if not chunks[at][0].builds]
        self._allocator.add_drafts(wanted)
        for at, _ in drafts:
            sequence, start, stop = chunks[at]
            chunks[at] = sequence, start, stop + sequence.drafts
            sequence.request.tokens_drafted += sequence.drafts  # type: ignore[union-attr]
            self.tokens_drafted += sequence.drafts

    def _claim_if_short(self, sequence: Sequence, tokens: int) -> None:
        """If it could not resume at `tokens`, a relative may yet have more."""
        if sequence.computed < tokens:
            self._allocator.pending_prefixes.claim(sequence)

    def _leave(self, sequence: Sequence) -> None:
        assert sequence.request
        self._allocator.stop(sequence)
        del sequence.request.sequences[sequence]
        sequence.leave()
