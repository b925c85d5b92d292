"""How many blocks a pool gets."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

import torch

from kvfork.backends.layout import CacheShape
from kvfork.backends.machine import free_memory
from kvfork.backends.platform import Platform

# Of the memory that the weights leave free. The rest is for a reward model or a trainer.
DEFAULT_MEMORY_SHARE = 0.25
MAX_BLOCKS = 2**31 - 1


def free_memory_on(device: torch.device) -> int:
    if device.type == "cpu":
        return free_memory()
    torch.cuda.empty_cache()  # The driver counts what PyTorch keeps for reuse as taken.
    return torch.cuda.mem_get_info(device)[0]


def pool_bytes(platform: Platform, shape: CacheShape, num_blocks: int) -> int:
    """The whole cache, with its padding and spare blocks."""
    return platform.layout(replace(shape, num_blocks=num_blocks)).size


def blocks_within(kv_memory: int | None, free: int, platform: Platform, shape: CacheShape) -> int:
    """The most for which the whole cache fits `kv_memory`."""
    size = partial(pool_bytes, platform, shape)
    if kv_memory is None:
        kv_memory = min(int(max(0, free) * DEFAULT_MEMORY_SHARE), size(MAX_BLOCKS))
    if kv_memory < size(1):
        block = size(2) - size(1)
        more = "the states of one sequence" if shape.bytes.state else "this backend's spare blocks"
        total = f", and with {more} it needs {size(1):,}" if size(0) else ""
        raise ValueError(f"kv_memory is {kv_memory:,} bytes, but one block takes {block:,}{total}")
    return bisect_right(range(1, 1 << 62), kv_memory, key=size)
