"""An engine on paper: its cache holds, in each slot, all tokens up to that slot's position."""

import zlib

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


class PaperEngine:
    """Asserts that each chunk reads its own tokens' cache, and writes only to its own blocks."""

    def __init__(self, num_blocks, block_size, max_batch_tokens=64, *, checked=True, **options):
        self.scheduler = Scheduler(num_blocks, block_size, max_batch_tokens, **options)
        self.pool, self.size, self.checked = self.scheduler.pool, block_size, checked
        self.cache, self.finished, self.branches, self.steps = {}, [], set(), 0

    def submit(self, prompt, n, max_tokens, caller=None):
        leader = PaperSequence(prompt, len(prompt) + max_tokens)
        leader.forks, request = n - 1, self.scheduler.open(caller or Caller(), n)
        self.scheduler.add(leader, request)
        return request

    def extend(self, branch, count):
        """It stays when it is done, with its blocks."""
        branch.goal = branch.length + count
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
        for source, target in step.copies:
            self.cache[target] = dict(self.cache.get(source, {}))
        written = {}
        tables = [self.scheduler.cache.blocks(sequence) for sequence, _, _ in step.chunks]
        for blocks, (sequence, start, stop) in zip(tables, step.chunks, strict=True):
            assert len(blocks) == -(-stop // self.size)
            for position in range(start, stop):
                block = blocks[position // self.size]
                assert written.setdefault(block, sequence) is sequence
                slots = self.cache.setdefault(block, {})
                slots[position % self.size] = sequence.tokens[: position + 1]
        for blocks, (sequence, _, stop) in zip(tables, step.chunks, strict=True):
            for position in range(stop):
                slots = self.cache[blocks[position // self.size]]
                assert slots[position % self.size] == sequence.tokens[: position + 1]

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
