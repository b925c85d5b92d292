import random

import pytest

from kvfork import cow_memory_simulator
from kvfork.arguments.sizes import parse_bytes
from kvfork.scheduler.kinds import CacheBytes
from kvfork.scheduler.kv_cache.full import FullCache
from kvfork.scheduler.kv_cache.pool import BlockPool
from kvfork.scheduler.sequence import Sequence

KEYS = [
    "total_physical_blocks",
    "total_logical_blocks",
    "shared_prompt_blocks",
    "cow_events",
    "new_generation_blocks",
    "memory_saved_pct",
]


@pytest.mark.parametrize(
    ("arguments", "figures"),
    [
        ((100, 3, [20, 30, 10], 16), [12, 24, 6, 2, 3, 50.0]),
        ((64, 4, [16] * 4, 16), [8, 20, 4, 0, 4, 60.0]),
        ((10, 3, [0, 5, 0], 4), [5, 10, 2, 1, 1, 50.0]),
        ((10, 1, [7], 4), [5, 5, 2, 0, 2, 0.0]),
        ((0, 2, [0, 0], 4), [0, 0, 0, 0, 0, 0.0]),
        ((10**6, 10**5, [16] * 10**5, 16), [162_500, 6_250_100_000, 62_500, 0, 10**5, 100.0]),
    ],
)
def test_known_figures(arguments, figures):
    assert list(cow_memory_simulator(*arguments).items()) == list(zip(KEYS, figures, strict=True))


@pytest.mark.parametrize("seed", range(200))
def test_equals_a_replay_on_the_pool(seed):
    rng = random.Random(seed)
    prompt, size = rng.choice([0, rng.randrange(70)]), rng.randint(1, 17)
    lengths = [rng.choice([0, 1, rng.randrange(50)]) for _ in range(rng.randint(1, 6))]
    cache = FullCache(BlockPool(1000), size, CacheBytes(), share=True, prefix_cache=True)
    sequences = [Sequence(prompt) for _ in lengths]
    assert cache.reserve(sequences[0])
    cache.grow(sequences[0], prompt)
    sequences[0].computed, prompt_blocks = prompt, cache.pool.used
    for child in sequences[1:]:
        cache.fork(sequences[0], child, prompt)
    writes = [s for s, length in zip(sequences, lengths, strict=True) for _ in range(length)]
    rng.shuffle(writes)
    for sequence in writes:
        sequence.length += 1
        assert cache.reserve(sequence)
        cache.grow(sequence, sequence.length)
        sequence.computed += 1
        cache.pool.check((s.last_block for s in sequences if s.num_blocks), 0)

    memory = cow_memory_simulator(prompt, len(lengths), lengths, size)
    assert memory["total_physical_blocks"] == cache.pool.used
    assert memory["total_logical_blocks"] == sum(s.num_blocks for s in sequences)
    assert memory["cow_events"] == len(cache.pool.copies)
    assert memory["new_generation_blocks"] == cache.pool.used - prompt_blocks - len(
        cache.pool.copies
    )
    tables = [cache.pool.blocks(s.last_block) for s in sequences]
    assert len({tuple(table[: memory["shared_prompt_blocks"]]) for table in tables}) == 1


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((-1, 1, [1], 4), "prompt_length"),
        ((1.5, 1, [1], 4), "prompt_length"),
        ((True, 1, [1], 4), "prompt_length"),
        ((1, 0, [], 4), "num_sequences"),
        ((1, 2, [1], 4), "gen_lengths"),
        ((1, 2, [1, -1], 4), r"gen_lengths\[1\]"),
        ((1, 1, [2.0], 4), r"gen_lengths\[0\]"),
        ((1, 1, 3, 4), "gen_lengths"),
        ((1, 1, [1], 0), "block_size"),
    ],
)
def test_errors_name_the_argument(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        cow_memory_simulator(*arguments)


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 << 30), (" 1.5 mib", 3 << 19), ("2GB", 2 * 10**9), ("512", 512)]
)
def test_sizes(text, size):
    assert parse_bytes("kv_memory", text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "0", "1,5GiB"])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="kv_memory"):
        parse_bytes("kv_memory", text)
