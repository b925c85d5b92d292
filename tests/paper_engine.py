"""An engine on paper: its cache holds, in each slot, all tokens up to that slot's position."""

import zlib

from kvfork.core.cache.kinds import Kind
from kvfork.core.scheduler import Scheduler
from kvfork.core.sequence import Caller, Sequence


class PaperSequence(Sequence):
    def __init__(self, tokens, goal=0, salt=0):
        super().__init__(len(tokens))
        self.tokens, self.goal, self.salt, self.forks = list(tokens), goal, salt, 0

    def content(self, start, stop):
        return tuple(self.tokens[start:stop])

    def append(self, tokens):
        self.tokens += tokens
        self.length = len(self.tokens)

    def draw(self):
        self.append([zlib.crc32(repr((self.tokens, self.salt)).encode()) % 3])


class PaperMemory:
    """Laid out as in a backend, so a write destroys whatever the other kind had there."""

    def __init__(self, sizes, capacity):
        self.sizes, self.capacity, self.slots = sizes, capacity, {kind: {} for kind in Kind}

    def read(self, kind, slot):
        return self.slots[kind].get(slot, {})

    def write(self, kind, slot, content):
        first = self._start(kind) + slot * self.sizes.of(kind)
        last = first + self.sizes.of(kind) - 1
        assert 0 <= first <= last < self.capacity
        for other in Kind:
            if other is not kind and (size := self.sizes.of(other)):
                start = self._start(other)
                for lost in range((first - start) // size, (last - start) // size + 1):
                    self.slots[other].pop(lost, None)
        self.slots[kind][slot] = content

    def _start(self, kind):
        return 0 if kind is Kind.FULL else self.capacity % self.sizes.of(kind)


class PaperEngine:
    """Asserts that each chunk reads its own tokens' cache, and writes only to its own blocks."""

    def __init__(self, num_blocks, block_size, max_batch_tokens=64, *, checked=True, **options):
        self.scheduler = Scheduler(num_blocks, block_size, max_batch_tokens, **options)
        self.pool, self.size, self.checked = self.scheduler.pool, block_size, checked
        self.cache = self.scheduler.cache
        self.memory = PaperMemory(self.cache.sizes, self.cache.capacity)
        self.finished, self.branches, self.steps = [], set(), 0

    def submit(self, prompt, n, max_tokens, caller=None):
        leader = PaperSequence(prompt, len(prompt) + max_tokens)
        leader.forks, request = n - 1, self.scheduler.open(caller or Caller(), n)
        self.scheduler.add(leader, request)
        return request

    def extend(self, branch, count):
        """It stays when it is done, with its blocks."""
        branch.goal, branch.rewinds = branch.length + count, True
        self.branches.add(branch)
        self.scheduler.add(branch, self.scheduler.open(Caller()))

    def fork(self, parent, count, length=None):
        tokens = parent.tokens[:length]
        children = [PaperSequence(tokens, salt=(parent.salt, i)) for i in range(count)]
        self.scheduler.fork(parent, children, len(tokens) - 1)
        return children

    def run(self):
        while self.scheduler.busy:
            self.step()
        return sorted(sequence.tokens for sequence in self.finished)

    def steps_until_done(self, request):
        before = self.steps
        while request.sequences:
            self.step()
        return self.steps - before

    def step(self):
        step = self.scheduler.schedule()
        self.steps += 1
        assert step.chunks, "no progress"
        assert len(step.chunks) <= self.scheduler.max_num_seqs
        assert sum(stop - start for _, start, stop in step.chunks) <= (
            self.scheduler.max_batch_tokens
        )
        if self.checked:
            self._execute(step)
        self.scheduler.commit(step)
        for sequence, _, stop in step.chunks:
            if stop == sequence.length:
                self._advance(sequence)
        if self.checked:
            self.scheduler.check()

    def _execute(self, step):
        memory, sizes = self.memory, self.scheduler.cache.sizes
        for kind, source, target in step.copies:
            memory.write(kind, target, dict(memory.read(kind, source)))
        for kind in (Kind.FULL, Kind.WINDOW):
            if sizes.of(kind):
                self._attend(step, kind, sizes.window if kind is Kind.WINDOW else 10**9)
        if sizes.state:
            self._recur(step)

    def _attend(self, step, kind, window):
        written, tables = {}, []
        for sequence, start, stop in step.chunks:
            blocks = self.pool.blocks(sequence.last_block)
            assert len(blocks) == -(-stop // self.size)
            tables.append(slots := [*map(step.lanes[kind].slot, blocks)] if step.lanes else blocks)
            for position in range(start, stop):
                slot = slots[position // self.size]
                assert written.setdefault(slot, sequence) is sequence
                entry = {position % self.size: sequence.tokens[: position + 1]}
                self.memory.write(kind, slot, self.memory.read(kind, slot) | entry)
        for slots, (sequence, start, stop) in zip(tables, step.chunks, strict=True):
            for position in range(max(0, start - window + 1), stop):
                block = self.memory.read(kind, slots[position // self.size])
                assert block[position % self.size] == sequence.tokens[: position + 1]

    def _recur(self, step):
        segments, readers, writers = iter(step.segments), {}, {}
        for sequence, position, stop in step.chunks:
            while position < stop:
                count, source, target = next(segments)
                if position:
                    assert self.memory.read(Kind.STATE, source)[0] == sequence.tokens[:position]
                    readers.setdefault(source, set()).add(sequence)
                position += count
                assert writers.setdefault(target, sequence) is sequence
                self.memory.write(Kind.STATE, target, {0: sequence.tokens[:position]})
            assert position == stop
        assert next(segments, None) is None
        assert all(readers.get(slot, set()) <= {writer} for slot, writer in writers.items())

    def _advance(self, sequence):
        request = sequence.request
        children = [
            PaperSequence(sequence.tokens, sequence.goal, salt + 1)
            for salt in range(sequence.forks)
        ]
        for member in (sequence, *children):
            member.draw()
        if children:
            sequence.forks = 0
            self.scheduler.fork(sequence, children, sequence.computed, request)
        for member in (sequence, *children):
            if member.length == member.goal:
                self.finished.append(member)
                if member in self.branches:
                    return self.scheduler.close(request)
                self.scheduler.release(member)
        return None if request.sequences else self.scheduler.close(request)
