"""The cache of some branches, out of the pool and back into one, perhaps at another block size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfork.backends.batch import Ints
from kvfork.engine.engine import Engine
from kvfork.engine.prompt import TokenPrompt
from kvfork.engine.sequence import TokenSequence
from kvfork.scheduler.closed_form import blocks_for
from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.kv_cache.base import Cache
from kvfork.scheduler.sequence import Table
from kvfork.scheduler.shared_runs import ranges

Records = NDArray[np.uint8]  # A row for each token, or for each state, as the backend stores it.


@dataclass(frozen=True)
class Snapshot:
    """Each block is in it once. The records of each kind are in the order of the blocks."""

    block_size: int
    # For each: the block before it (or itself), its tokens, and the first that its window has.
    blocks: Ints
    ends: Ints  # For each branch: its last block, its computed tokens, and its state.
    records: dict[Kind, Records]

    def check(self, lengths: list[int]) -> None:
        """That no index points outside it, given the branches' numbers of tokens."""
        size, depths = self.block_size, list[int]()
        blocks = self.blocks.tolist()
        for block, (parent, tokens, start) in enumerate(blocks):
            fits = 0 <= parent <= block and 0 <= start <= tokens and 0 < tokens <= size
            if not fits or (parent < block and blocks[parent][1] < size):
                raise ValueError(f"block {block} does not fit the others")
            depths.append(depths[parent] + 1 if parent < block else 0)
        states = len(self.records[Kind.STATE]) if Kind.STATE in self.records else 1
        for (last, computed, state), length in zip(self.ends.tolist(), lengths, strict=True):
            if computed and not (
                0 <= last < len(blocks)
                and 0 < computed - depths[last] * size <= blocks[last][1]
                and computed <= length
                and 0 <= state < states
            ):
                raise ValueError("a branch's cache lies outside the file")
        for kind, records in self.records.items():
            if kind is not Kind.STATE and len(records) != self.counts(kind).sum():
                raise ValueError("its blocks do not match its cache")

    def counts(self, kind: Kind) -> NDArray[Any]:
        """The records of each block."""
        _, tokens, starts = self.blocks.astype(np.int64).T
        return np.asarray(tokens - starts if kind is Kind.WINDOW else tokens)


def take_snapshot(engine: Engine, prompts: list[TokenPrompt]) -> Snapshot:
    forks: list[TokenSequence] = []
    try:
        return _read(engine, [_standing_for(engine, prompt, forks) for prompt in prompts])
    finally:
        for fork in forks:
            engine.free(fork)


def restore_snapshot(engine: Engine, snapshot: Snapshot, sequences: list[TokenSequence]) -> None:
    """For new sequences. One that the pool has no room for gets no cache."""
    runner, cache = engine.runner, engine.scheduler.cache
    widths = {kind: runner.backend.record_bytes(kind) for kind in _kinds(cache)}
    if widths != {kind: records.shape[1] for kind, records in snapshot.records.items()}:
        raise ValueError("its cache does not have the shape of this model's")
    restorer = _Restorer(engine, snapshot)
    try:
        for sequence, end in zip(sequences, snapshot.ends.tolist(), strict=True):
            restorer.place(sequence, *end)
        runner.copy(cache.make_schedule([]).copies)
        restorer.write()
    except BaseException:  # Blocks may be indexed and not written.
        engine.drop_cache()
        raise


def _kinds(cache: Cache) -> list[Kind]:
    return [kind for kind in Kind if cache.sizes.of(kind)]


def _standing_for(engine: Engine, prompt: TokenPrompt, forks: list[TokenSequence]) -> Table:
    """A branch's own sequence, or a fork of it if that has grown in an `extend`."""
    tokens, sequence = prompt.tokens, prompt.parent
    assert sequence
    if sequence.request or sequence.released or sequence.base.common(tokens) < sequence.length:
        forks.append(TokenSequence(tokens))
        engine.live.fork(sequence, forks[-1:])
        sequence = forks[-1]
    engine.scheduler.gather(sequence)
    return sequence


def _read(engine: Engine, tables: list[Table]) -> Snapshot:
    runner, cache = engine.runner, engine.scheduler.cache
    runner.copy(cache.make_schedule([]).copies)
    size, numbers, blocks = cache.block_size, dict[int, int](), list[list[int]]()
    parts: dict[int, int] = {}
    states: dict[int, int] = {}
    ends = []
    for table in tables:
        new, number = [], None
        for _, block in cache.pool.backwards(table.last_block, table.num_blocks):
            if (number := numbers.get(block)) is not None:
                break
            new.append(block)
        for block in reversed(new):
            if number is not None:
                blocks[number][1] = size
            blocks.append([len(blocks) if number is None else number, 0])
            number = numbers[block] = len(blocks) - 1
        if number is not None:
            blocks[number][1] = max(blocks[number][1], (table.computed - 1) % size + 1)
        parts |= (own := cache.parts(table))
        state = states.setdefault(min(own), len(states)) if own and cache.sizes.state else 0
        ends.append((number or 0, table.computed, state))
    for block, fields in zip(numbers, blocks, strict=True):
        fields.append(min(fields[1], parts.get(block, size) if cache.sizes.window else size))
    records = {}
    for kind in _kinds(cache):
        spans = [
            (block, start if kind is Kind.WINDOW else 0, tokens)
            for block, (_, tokens, start) in zip(numbers, blocks, strict=True)
        ]
        spans = [(state, 0, 1) for state in states] if kind is Kind.STATE else spans
        records[kind] = runner.read(kind, *_addresses(cache, kind, spans))
    as_rows = (np.array(rows, np.int32).reshape(-1, 3) for rows in (blocks, ends))
    return Snapshot(size, next(as_rows), next(as_rows), records)


def _addresses(cache: Cache, kind: Kind, spans: list[tuple[int, int, int]]) -> tuple[Ints, Ints]:
    """The address and the offset of each record, given owners with their first and last offsets."""
    found = [
        (cache.address(kind, owner), start, stop) for owner, start, stop in spans if start < stop
    ]
    addresses, starts, stops = np.array(found, np.int64).reshape(-1, 3).T
    counts = stops - starts
    return addresses.repeat(counts).astype(np.int32), ranges(starts, counts).astype(np.int32)


class _Restorer:
    """A new block goes by the saved block of its last token, and by where it ends."""

    def __init__(self, engine: Engine, snapshot: Snapshot) -> None:
        self._engine = engine
        self._cache = engine.scheduler.cache
        self._snapshot = snapshot
        self._parents = snapshot.blocks[:, 0].tolist()
        self._ends = {kind: snapshot.counts(kind).cumsum() for kind in (Kind.FULL, Kind.WINDOW)}
        self._blocks: dict[tuple[int, int], int] = {}
        self._tables: dict[tuple[int, int], Table] = {}
        # For each owner of an address: the first offset to write, and the records from there on.
        self._writes: dict[Kind, dict[int, tuple[int, Any]]] = {kind: {} for kind in Kind}

    def place(self, sequence: TokenSequence, last: int, computed: int, state: int) -> None:
        cache, scheduler, size = self._cache, self._engine.scheduler, self._cache.block_size
        if not computed:
            return
        if equal := self._tables.get((last, computed)):
            scheduler.share(equal, sequence)
            return
        saved = _Chain(self._parents, last, computed, self._snapshot.block_size)
        shared, block = computed // size, None
        while shared and (block := self._blocks.get(saved.key(shared * size))) is None:
            shared -= 1
        known = self._window_known_from(saved, computed) if cache.sizes.window else 0
        if not scheduler.restore(sequence, block, shared, computed, known):
            return
        places = cache.pool.backwards(sequence.last_block, sequence.num_blocks)
        parts = cache.parts(sequence)
        for at, block in places:
            start, stop = at * size, min(computed, (at + 1) * size)
            windowed = cache.sizes.window and block in parts
            if at >= shared:
                self._plan(Kind.FULL, block, 0, saved.positions(start, stop))
                if cache.share:
                    self._blocks[saved.key(stop)] = block
            elif not windowed:
                break
            if windowed:
                self._plan(
                    Kind.WINDOW, block, parts[block], saved.positions(start + parts[block], stop)
                )
        if cache.sizes.state:
            self._writes[Kind.STATE][min(parts)] = 0, np.array([state])
        if cache.share:
            self._tables[last, computed] = sequence

    def write(self) -> None:
        for kind, records in self._snapshot.records.items():
            # Kernels read a block whole, so what lies before the window must at least be finite.
            gaps = [(owner, 0, start) for owner, (start, _) in self._writes[kind].items() if start]
            addresses, offsets = _addresses(self._cache, kind, gaps)
            self._engine.runner.write(
                kind, addresses, offsets, np.zeros((len(addresses), records.shape[1]), np.uint8)
            )
            for spans, rows in self._runs(kind):
                places = _addresses(self._cache, kind, spans)
                self._engine.runner.write(kind, *places, records[rows])

    def _runs(self, kind: Kind) -> Iterator[tuple[list[tuple[int, int, int]], Any]]:
        """Stretches of records that follow one another, so that they need no gathering."""
        spans, first, stop = list[tuple[int, int, int]](), 0, 0
        for owner, (start, rows) in sorted(
            self._writes[kind].items(), key=lambda one: one[1][1][0]
        ):
            span = owner, start, start + len(rows)
            if rows[-1] - rows[0] != len(rows) - 1:
                yield [span], rows
                continue
            if rows[0] != stop:
                yield spans, slice(first, stop)
                spans, first = [], rows[0]
            spans.append(span)
            stop = rows[-1] + 1
        yield spans, slice(first, stop)

    def _plan(self, kind: Kind, block: int, start: int, places: tuple[Any, Any]) -> None:
        blocks, offsets = places
        tokens = self._snapshot.blocks[blocks, 1]
        self._writes[kind][block] = start, self._ends[kind][blocks] - tokens + offsets

    def _window_known_from(self, saved: "_Chain", computed: int) -> int:
        first = max(0, computed - self._cache.sizes.window - 2 * self._cache.block_size)
        blocks, offsets = saved.positions(first, computed)
        lacking = np.flatnonzero(offsets < self._snapshot.blocks[blocks, 2])
        return first + int(lacking[-1]) + 1 if len(lacking) else first


class _Chain:
    """A saved table, which is followed back only as far as it is asked about."""

    def __init__(self, parents: list[int], last: int, tokens: int, block_size: int) -> None:
        self._parents = parents
        self._backwards = [last]
        self._count = blocks_for(tokens, block_size)
        self._block_size = block_size

    def key(self, end: int) -> tuple[int, int]:
        return self._block((end - 1) // self._block_size), end

    def positions(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The block and the offset of each."""
        places, offsets = np.divmod(np.arange(start, stop), self._block_size)
        blocks = [self._block(at) for at in range(places[0], places[-1] + 1)]
        return np.array(blocks)[places - places[0]], offsets

    def _block(self, at: int) -> int:
        while len(self._backwards) < self._count - at:
            self._backwards.append(self._parents[self._backwards[-1]])
        return self._backwards[self._count - 1 - at]
