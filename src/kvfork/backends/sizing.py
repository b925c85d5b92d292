"""How many blocks a pool gets."""

import torch

from kvfork.backends.base import CacheShape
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


def blocks_within(kv_memory: int | None, free: int, platform: Platform, block: CacheShape) -> int:
    """The most for which the whole cache, with its padding and spare blocks, fits `kv_memory`."""
    size, spare = platform.block_bytes(block), platform.spare_blocks(block.block_size)
    if kv_memory is None:
        kv_memory = min(int(max(0, free) * DEFAULT_MEMORY_SHARE), MAX_BLOCKS * size)
    if kv_memory < (1 + spare) * size:
        more = f", and this backend keeps {spare:,} spare" if spare else ""
        raise ValueError(f"kv_memory is {kv_memory:,} bytes, but one block takes {size:,}{more}")
    return kv_memory // size - spare
