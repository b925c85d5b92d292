import numpy as np
import pytest
import torch
from attention_cases import batch_of, check_random_tree, dense, shape_of

from kvfork.backends.base import AttentionParams
from kvfork.backends.triton import backend as triton_backend
from kvfork.backends.triton.backend import Pattern, TritonBackend
from kvfork.backends.triton.tiling import NARROW, TASK_FIELDS, tile

# The weights are rounded to the cache's dtype for the second product.
TOLERANCES = {torch.float32: 3e-5, torch.bfloat16: 3e-2, torch.float16: 3e-3}


class QuicklyPoisoned(TritonBackend):
    """The interpreter would take minutes to attend over a whole pool of NaNs."""

    def attend(self, layer, q, k, v, params):
        if not k.isnan().all():
            return super().attend(layer, q, k, v, params)
        self.cache.fill_(torch.nan)
        return q


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_random_trees_match_dense_attention(device, seed):
    dtype = list(TOLERANCES)[seed % 3]
    check_random_tree(lambda s: QuicklyPoisoned(s, device), seed, dtype, TOLERANCES[dtype], root=60)


@pytest.mark.parametrize(
    ("size", "dtype", "window", "softcap"),
    [
        (64, torch.float32, None, None),
        (128, torch.bfloat16, None, 2.0),
        (128, torch.float16, 300, None),
        (256, torch.bfloat16, 1, None),
        (256, torch.float16, 500, 30.0),
        (512, torch.float16, None, None),
    ],
)
def test_a_long_prefix_is_split_and_merged(device, monkeypatch, size, dtype, window, softcap):
    """Three samples decode and a fourth prefills, all after 800 shared tokens."""
    torch.manual_seed(0)
    monkeypatch.setattr(triton_backend, "INTERPRETED_PROCESSORS", 16)
    backend = TritonBackend(shape_of(1, 1, size, 60, 16, dtype), device)
    backend.cache.fill_(torch.nan)
    prefix = torch.randn(2, 800, 1, size).to(dtype)
    for blocks, part in zip(backend.keys_values(0), prefix, strict=True):
        blocks[:50] = part.unflatten(0, (50, 16))
    counts, params = [1, 1, 9, 1], AttentionParams(size**-0.5, window, softcap)
    batch = batch_of([([*range(50), 50 + i], 800, 800 + n) for i, n in enumerate(counts)], 16)
    assert np.diff(backend.tile(batch, Pattern(backend.attended(0), 4)).bounds).min() > 2
    rows = torch.randn(12, 6, size).to(dtype)
    backend.prepare(batch)
    found = backend.attend(0, *rows.to(device).split([4, 1, 1], 1), params)
    expected = [
        dense(q, torch.cat([prefix[0], k]), torch.cat([prefix[1], v]), params)
        for q, k, v in (own.split([4, 1, 1], 1) for own in rows.split(counts))
    ]
    assert found.dtype == dtype
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(found.float().cpu(), torch.cat(expected), atol=tolerance, rtol=0)


def keys_read(tasks):
    tasks = tasks.reshape(-1, TASK_FIELDS)
    return (tasks[:, 4] - tasks[:, 3]).sum()


def test_each_shared_block_is_read_once_at_every_depth():
    tables = [[*range(60), 60 + i // 4, 70 + i // 2, 80 + i] for i in (5, 0, 3, 6, 1, 4, 7, 2)]
    tiling = tile(batch_of([(table, 1007, 1008) for table in tables], 16), 16, 4, 128, (33, 33))
    assert keys_read(tiling.wide) == 60 * 16
    assert keys_read(tiling.narrow) == (2 + 4 + 8) * 16


def test_a_shared_run_fills_the_chip_and_enough_unshared_ones_stay_whole():
    shared = batch_of([([*range(256), 256 + i], 4096, 4097) for i in range(256)], 16)
    assert tile(shared, 16, 4, 128, (33, 33)).counts[2] == 32
    apart = batch_of([(range(257 * i, 257 * i + 257), 4096, 4097) for i in range(256)], 16)
    assert tile(apart, 16, 4, 128, (33, 33)).counts.tolist() == [256, 256, 0]


@pytest.mark.parametrize("seed", range(20))
def test_every_query_meets_each_of_its_keys_once(seed):
    """On trees too large for the interpreter, by following the tasks in NumPy."""
    rng = np.random.default_rng(seed)
    size, group = rng.choice([1, 3, 16]), rng.choice([1, 3, 7, 40])
    tables, used = [[]], 0
    for _ in range(12):
        parent, more = tables[rng.integers(len(tables))], rng.integers(1, 900 // size)
        tables.append([*parent, *range(used, used + more)])
        used += more
    stops = [len(table) * size - rng.integers(size) for table in tables[1:]]
    starts = [max(0, stop - rng.choice([1, 1, 9])) for stop in stops]
    batch = batch_of(list(zip(tables[1:], starts, stops, strict=True)), size)
    tiling = tile(batch, size, group, 64, rng.choice([1, 33, 500], 2))

    own = [
        np.array(table).repeat(size) * size + np.arange(len(table) * size) % size
        for table, start, stop in zip(tables[1:], starts, stops, strict=True)
        for _ in range(start, stop)
    ]
    met = np.zeros((len(own), group, max(stops)), int)
    for tasks, width in (tiling.narrow, NARROW), (tiling.wide, 64):
        for first, end, offset, start, stop in tasks.reshape(-1, TASK_FIELDS):
            at = np.arange(start, stop)
            addresses = tiling.tables[offset + at // size] * size + at % size
            for query in range(first, min(end, first + width)):
                row = tiling.rows[query // group]
                assert tiling.bounds[row] <= tiling.places[query // group] < tiling.bounds[row + 1]
                assert (addresses == own[row][start:stop]).all()
                met[row, query % group, start:stop] += 1
    assert sorted(tiling.places) == list(range(len(tiling.rows)))
    for row, position in enumerate(batch.positions()):
        assert (met[row, :, : position + 1] == 1).all()
        assert tiling.addresses[row] == own[row][position] // size


def test_a_window_reads_only_what_it_covers():
    batch = batch_of([([*range(60), 60 + i], 960 + i, 961 + i) for i in range(2)], 16)
    tiling = tile(batch, 16, 4, 128, (33, 33), window=40)
    assert keys_read(tiling.narrow) == 39 + 16 + 16  # The kernel stops at each row's position.


def test_the_widest_head_is_named(device):
    with pytest.raises(ValueError, match="up to 512, not 513"):
        TritonBackend(shape_of(1, 1, 513, 1, 16, torch.float16), device)
