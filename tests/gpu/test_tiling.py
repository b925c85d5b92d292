"""Attention's tasks, followed in Python, on trees that are too large for the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
from attention_cases import batch_of

from kvfork.backends.triton.graphs import PARTIALS_PER_ROW, SPARE_PARTIALS
from kvfork.backends.triton.stacks import Geometry, span_bounds
from kvfork.backends.triton.tiling import FINISHING, STORES, WIDE, Task, tile

# Llama 3.1 8B on an H100.
H100 = Geometry(block_size=16, group=4, key_tile=64, span=512, widths=(128, 16), wanted=(16, 49))


def tasks_of(tiling):
    for launch, bounds in enumerate(zip(tiling.bounds, tiling.bounds[1:], strict=False)):
        for fields in tiling.tasks.reshape(-1, len(Task._fields))[slice(*bounds)].tolist():
            yield launch, Task(*fields)


def keys_read(tiling):
    """In each launch."""
    tasks = list(tasks_of(tiling))
    return [sum(t.stop - t.start for launch, t in tasks if launch == one) for one in range(3)]


def decoding(tables, length):
    return batch_of([(table, length - 1, length) for table in tables], 16)


def sums_of(tiling, geometry, positions, places_of_keys):
    """For each query, a list of its spans, each a list of the keys that it saw in each tile."""
    size, group, step, bounds = (
        geometry.block_size,
        geometry.group,
        geometry.key_tile,
        span_bounds(geometry.span),
    )
    stored, finished = {}, {}
    for launch, task in tasks_of(tiling):
        assert task.start % step == 0
        for query in range(task.first, min(task.end, task.first + geometry.widths[launch != WIDE])):
            (entry, head), spans = divmod(query, group), []
            row, place = tiling.rows[entry], tiling.places[entry]
            if task.closed != STORES:
                assert launch == FINISHING or not task.closed + task.opened
                for nth in range(task.closed + task.opened):
                    earlier, its_row, its_spans = stored.pop((place + nth, head))
                    assert (its_row, earlier < launch) == (row, True)
                    assert len(its_spans) == 1 or (not nth and task.closed)
                    spans += its_spans
            low = positions[row] + 1 - (geometry.window or 1 << 30)
            seen = np.arange(max(task.start, low), min(task.stop, positions[row] + 1))
            found = tiling.tables[task.offset + seen // size] * size + seen % size
            assert (found == places_of_keys[row][seen]).all()
            for first in range(task.start, task.stop, step):
                if first in bounds or (first == task.start and not task.opened):
                    spans.append([])
                if keys := range(max(first, low), min(first + step, positions[row] + 1)):
                    spans[-1].append(keys)
            if task.closed == STORES:
                assert (place, head) not in stored
                stored[place, head] = launch, row, spans
            else:
                assert finished.setdefault((row, head), spans) is spans
    assert not stored
    return {query: [span for span in spans if span] for query, spans in finished.items()}


def sum_by_position(position, geometry):
    step, spans = geometry.key_tile, {}
    low = max(0, position + 1 - (geometry.window or 1 << 30))
    for first in range(low // step * step, position + 1, step):
        span = spans.setdefault(span_bounds(geometry.span).searchsorted(first, "right"), [])
        span.append(range(max(first, low), min(first + step, position + 1)))
    return list(spans.values())


@pytest.mark.parametrize("seed", range(60))
def test_what_a_query_adds_to_what_depends_on_its_position_alone(seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    size, window = one_of(1, 3, 16, 48), one_of(None, None, None, 1, 70, 300)
    wanted = one_of(1, 8, 500), one_of(1, 8, 500)
    geometry = Geometry(size, one_of(1, 2, 5), 16, 32, (one_of(4, 16), 4), wanted, window=window)
    tables, used = [[]], 0
    for _ in range(12):
        parent, more = tables[rng.integers(len(tables))], 1 + rng.integers(one_of(50, 400) // size)
        tables.append([*parent, *range(used, used + more)])
        used += more
    decodes, chunks = seed % 2, []
    for table in tables[1:]:
        stop = len(table) * size - rng.integers(size)
        chunks.append((table, max(0, stop - (1 if decodes else one_of(1, 1, 3, 14))), stop))
    batch = batch_of(chunks, size)
    tiling, positions = tile(batch, geometry), batch.positions()
    places = [
        (np.array(table)[:, None] * size + np.arange(size)).ravel()
        for table, start, stop in chunks
        for _ in range(start, stop)
    ]
    assert tiling.addresses.tolist() == [
        own[at] // size for own, at in zip(places, positions, strict=True)
    ]
    # Decoding keeps a tiling as far as the end of each row's block.
    for at in [positions, positions // size * size + size - 1][: 1 + decodes]:
        assert sums_of(tiling, geometry, at, places) == {
            (row, head): sum_by_position(position, geometry)
            for row, position in enumerate(at)
            for head in range(geometry.group)
        }


def test_spans_grow_with_the_position():
    bounds = span_bounds(512)
    assert bounds[:19].tolist() == [*range(0, 8193, 512), 9216, 10240]
    assert bounds.searchsorted(131_072) == 48


def test_a_shared_prompt_is_read_once_but_for_the_tile_with_the_fork():
    tiling = tile(decoding([[*range(61), 70 + i] for i in range(8)], 61 * 16 + 5), H100)
    assert keys_read(tiling) == [15 * 64, 0, 8 * (16 + 16)]


def test_a_fork_below_a_fork_reads_the_start_of_its_span_again():
    tables = [
        [*range(40), *range(100 * (1 + i // 8), 100 * (1 + i // 8) + 20), 50 + i] for i in range(16)
    ]
    assert keys_read(tile(decoding(tables, 961), H100)) == [512 + 2 * (960 - 512), 0, 16 * 16]


def test_a_long_context_fills_the_chip_and_enough_of_them_stay_whole():
    for rows, tasks in (1, [0, 8, 1]), (256, [0, 0, 256]):
        apart = decoding([range(257 * i, 257 * i + 257) for i in range(rows)], 4097)
        assert np.diff(tile(apart, H100).bounds).tolist() == tasks
    shared = decoding([[*range(256), 256 + i] for i in range(64)], 4097)
    assert np.diff(tile(shared, H100).bounds).tolist() == [16, 0, 64]


def test_a_prompt_stores_no_partial_unless_it_is_short_after_a_long_context():
    for start, rows, stores in (0, 2048, False), (30_000, 2048, False), (30_000, 40, True):
        tiling = tile(batch_of([(range(2048), start, start + rows)], 16), H100)
        assert any(task.closed == STORES for _, task in tasks_of(tiling)) == stores


@pytest.mark.parametrize("rows", [1, 64, 128, 256, 512, 1024, 2048])
@pytest.mark.parametrize("blocks", [256, 1024, 2048])
def test_many_samples_of_a_long_prompt_fit_a_graph(rows, blocks):
    tiling = tile(
        decoding([[*range(blocks), blocks + i] for i in range(rows)], 16 * blocks + 1), H100
    )
    assert len(tiling.rows) - rows <= PARTIALS_PER_ROW * rows + SPARE_PARTIALS


def test_a_window_reads_only_the_tiles_that_it_covers():
    batch = decoding([[*range(60), 60 + i] for i in range(2)], 961)
    assert keys_read(tile(batch, replace(H100, window=40))) == [0, 64, 2 * 16]
