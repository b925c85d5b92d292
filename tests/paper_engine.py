"""An engine on paper: its cache holds, in each slot, all tokens up to that slot's position."""

import zlib

from kvfork.core.scheduler import Scheduler
from kvfork.core.sequence import Sequence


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

    def __init__(self, num_blocks, block_size, max_batch_tokens=64, **options):
        self.scheduler = Scheduler(num_blocks, block_size, max_batch_tokens, **options)
        self.pool, self.size = self.scheduler.pool, block_size
        self.cache, self.finished = {}, []

    def submit(self, prompt, n, max_tokens):
        leader = PaperSequence(prompt, len(prompt) + max_tokens)
        leader.forks = n - 1
        self.scheduler.add(leader)

    def run(self, on_finish=None):
        while self.scheduler.busy:
            self.step(on_finish or self.scheduler.release)
        return sorted(sequence.tokens for sequence in self.finished)

    def step(self, on_finish):
        step = self.scheduler.schedule()
        assert step.chunks, "no progress"
        assert sum(stop - start for _, start, stop in step.chunks) <= (
            self.scheduler.max_batch_tokens
        )
        self._execute(step)
        self.scheduler.commit(step)
        for sequence, _, stop in step.chunks:
            if stop == sequence.length:
                self._advance(sequence, on_finish)
        self.scheduler.check()

    def _execute(self, step):
        for source, target in step.copies:
            self.cache[target] = dict(self.cache[source])
        written = {}
        for sequence, start, stop in step.chunks:
            for position in range(start, stop):
                block = sequence.blocks[position // self.size]
                assert written.setdefault(block, sequence) is sequence
                slots = self.cache.setdefault(block, {})
                slots[position % self.size] = sequence.tokens[: position + 1]
        for sequence, _, stop in step.chunks:
            for position in range(stop):
                slots = self.cache[sequence.blocks[position // self.size]]
                assert slots[position % self.size] == sequence.tokens[: position + 1]

    def _advance(self, sequence, on_finish):
        children = [
            PaperSequence(sequence.tokens, sequence.goal, salt + 1)
            for salt in range(sequence.forks)
        ]
        for member in (sequence, *children):
            member.draw()
        if children:
            sequence.forks = 0
            self.scheduler.fork(sequence, children)
        for member in (sequence, *children):
            if member.length == member.goal:
                self.finished.append(member)
                on_finish(member)
