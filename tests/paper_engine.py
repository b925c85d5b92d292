"""An engine on paper: its cache holds, for each position, all tokens up to there."""

import zlib

from tables import check_runs, tables_of

from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.scheduler import Scheduler
from kvfork.scheduler.sequence import Caller, Request, Sequence


class PaperSequence(Sequence):
    def __init__(self, tokens, goal=0, salt=0):
        super().__init__(len(tokens))
        self.guesses = []  # Its drafts.
        self.tokens, self.goal, self.salt, self.forks = list(tokens), goal, salt, 0

    def content(self, start, stop):
        assert stop <= len(self.tokens), "a token is not known yet"
        return tuple(self.tokens[start:stop])

    def append(self, tokens):
        self.tokens += tokens
        self.length = len(self.tokens)

    def leave(self):
        super().leave()
        self.guesses = []

    def draw(self):
        self.append([self.after(self.tokens)])

    def after(self, tokens):
        return zlib.crc32(repr((tokens, self.salt)).encode()) % 3

    def up_to(self, stop):
        """What the model is given. In place of a placeholder, the device has the token."""
        placeholder = [self.after(self.tokens)] if self.in_flight else []
        return (self.tokens + placeholder + self.guesses)[:stop]


class PaperMemory:
    """Laid out as in a backend, so a write destroys whatever the other kind had there."""

    def __init__(self, sizes, capacity):
        self.sizes, self.capacity, self.addresses = sizes, capacity, {kind: {} for kind in Kind}

    def read(self, kind, address):
        return self.addresses[kind].get(address, {})

    def write(self, kind, address, content):
        first = self._start(kind) + address * self.sizes.of(kind)
        last = first + self.sizes.of(kind) - 1
        assert 0 <= first <= last < self.capacity
        for other in Kind:
            if other is not kind and (size := self.sizes.of(other)):
                start = self._start(other)
                for lost in range((first - start) // size, (last - start) // size + 1):
                    self.addresses[other].pop(lost, None)
        self.addresses[kind][address] = content

    def _start(self, kind):
        return 0 if kind is Kind.FULL else self.capacity % self.sizes.of(kind)


class PaperEngine:
    """Asserts that each chunk reads its own tokens' cache, and writes only to its own blocks."""

    def __init__(
        self, num_blocks, block_size, max_batch_tokens=64, *, checked=True, overlap=False,
        drafting=None, **options,
    ):  # fmt: skip
        """`drafting` is a random generator, which makes up drafts that are right in part."""
        self.overlap, self.drafting, self.in_flight, self.accepted = overlap, drafting, [], 0
        self.scheduler = Scheduler(num_blocks, block_size, max_batch_tokens, **options)
        self.pool, self.size, self.checked = self.scheduler.pool, block_size, checked
        self.cache = self.scheduler.cache
        self.memory = PaperMemory(self.cache.sizes, self.cache.capacity)
        self.finished, self.branches, self.steps = [], set(), 0

    def submit(self, prompt, n, max_tokens, caller=None):
        leader = PaperSequence(prompt, len(prompt) + max_tokens)
        leader.forks, request = n - 1, self.scheduler.open(Request(n), caller or Caller())
        self.scheduler.add(leader, request)
        return request

    def extend(self, branch, count):
        """It stays when it is done, with its blocks."""
        branch.goal, branch.rewinds = branch.length + count, True
        self.branches.add(branch)
        self.scheduler.add(branch, self.scheduler.open(Request(), Caller()))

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
        earlier = [(one, request) for one, request in self.in_flight if one.request is request]
        for sequence, _ in earlier:
            waits = sequence.forks or sequence.guesses
            sequence.length += not waits and sequence.length + 1 < sequence.goal
        step = self.scheduler.schedule(propose=self.drafting and self._propose)
        self.steps += 1
        assert step.chunks or self.in_flight, "no progress"
        assert len(step.chunks) <= self.scheduler.max_num_seqs
        assert sum(stop - start for _, start, stop in step.chunks) <= (
            self.scheduler.max_batch_tokens
        )
        if self.checked:
            self._execute(step)
        for sequence, _, _ in step.chunks:
            del sequence.guesses[sequence.drafts :]
        self.scheduler.commit(step)
        ready = [(one, one.request) for one, _, _ in step.chunks if one.computed == one.length]
        for sequence, _ in ready:
            sequence.in_flight += 1
        self.in_flight, ready = (ready, earlier) if self.overlap else ([], ready)
        for sequence, _ in ready:
            sequence.in_flight -= 1
            if sequence.guesses and not sequence.in_flight:
                self._accept(sequence)
            self._advance(sequence)
        if self.checked:
            self.scheduler.check()

    def _propose(self, chunks, room):
        drafts, spare = [], room.spare
        for at, (sequence, start, stop) in enumerate(chunks):
            most = min(20, spare, sequence.goal - sequence.length - 1)
            if sequence.forks or not start + 1 == stop == sequence.length or most < 1:
                continue
            known = sequence.up_to(stop)
            for _ in range(self.drafting.randint(0, most)):
                token = sequence.after(known + sequence.guesses)
                sequence.guesses.append(token if self.drafting.random() < 0.8 else 9)
            if sequence.guesses:
                drafts.append((at, len(sequence.guesses)))
                spare -= len(sequence.guesses)
        return drafts

    def _accept(self, sequence):
        before, kept = sequence.length, sequence.drafts
        guesses, sequence.guesses = sequence.guesses, []
        for guess in guesses:
            if guess != sequence.after(sequence.tokens):
                break
            sequence.draw()
        self.accepted += sequence.length - before
        self.scheduler.accept([(sequence, sequence.length - before)])
        assert not kept or sequence.computed == sequence.length, "a trim lost accepted tokens"

    def _execute(self, step):
        memory, sizes = self.memory, self.scheduler.cache.sizes
        for kind, source, target in step.copies:
            memory.write(kind, target, dict(memory.read(kind, source)))
        for kind in (Kind.FULL, Kind.WINDOW):
            if sizes.of(kind) and step.chunks:
                self._attend(step, kind, sizes.window if kind is Kind.WINDOW else 10**9)
        if sizes.state:
            self._recur(step)

    def _attend(self, step, kind, window):
        runs = self.scheduler.shared_runs(step)
        written, tables = {}, tables_of(runs, kind)
        check_runs(runs, [self.pool.blocks(one.last_block) for one, _, _ in step.chunks])
        for addresses, (sequence, start, stop) in zip(tables, step.chunks, strict=True):
            assert len(addresses) == -(-stop // self.size)
            for position in range(start, stop):
                address = addresses[position // self.size]
                assert written.setdefault(address, sequence) is sequence
                entry = {position % self.size: sequence.up_to(position + 1)}
                self.memory.write(kind, address, self.memory.read(kind, address) | entry)
        for addresses, (sequence, start, stop) in zip(tables, step.chunks, strict=True):
            for position in range(max(0, start - window + 1), stop):
                block = self.memory.read(kind, addresses[position // self.size])
                assert block[position % self.size] == sequence.up_to(position + 1)

    def _recur(self, step):
        segments, readers, writers = iter(step.segments), {}, {}
        for sequence, position, stop in step.chunks:
            while position < stop:
                count, source, target = next(segments)
                if position:
                    assert self.memory.read(Kind.STATE, source)[0] == sequence.up_to(position)
                    readers.setdefault(source, set()).add(sequence)
                position += count
                assert writers.setdefault(target, sequence) is sequence
                self.memory.write(Kind.STATE, target, {0: sequence.up_to(position)})
            assert position == stop
        assert next(segments, None) is None
        assert all(readers.get(address, set()) <= {writer} for address, writer in writers.items())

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
            self.scheduler.fork(sequence, children, sequence.length - 1, request)
        for member in (sequence, *children):
            if member.length == member.goal:
                self.finished.append(member)
                if member in self.branches:
                    return self.scheduler.close(request)
                self.scheduler.release(member)
        return None if request.sequences else self.scheduler.close(request)
