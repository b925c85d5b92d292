"""How many blocks a pool gets, and how much a step holds."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

import torch

from kvfork.backends.devices import empty_cache
from kvfork.backends.layout import CacheShape
from kvfork.backends.machine import free_memory
from kvfork.backends.platform import Platform
from kvfork.backends.runner import GPU_LOGIT_ROWS

# Of the memory that the weights leave free. The rest is for other programs, or for a trainer.
DEFAULT_MEMORY_SHARE = 0.25
OWN_GPU_SHARE = 0.9  # Where kvfork loaded the model itself. A step's own memory comes out of it.
# Tokens and sequences in a step. A prompt runs at full rate in what decoding leaves of it.
CPU_STEP, GPU_STEP = (512, 256), (2048, 1024)
_LOGIT_COPIES, _ACTIVATION_BYTES = 8, 1 << 20  # Of the sampler's rows; and for each token.
MAX_BLOCKS = 2**31 - 1


def free_memory_on(device: torch.device) -> int:
    if device.type == "cpu":
        return free_memory()
    empty_cache()  # The driver counts what PyTorch keeps for reuse as taken.
    return torch.cuda.mem_get_info(device)[0]


def pool_bytes(platform: Platform, shape: CacheShape, num_blocks: int) -> int:
    """The whole cache, with its padding."""
    return platform.layout(replace(shape, num_blocks=num_blocks)).size


def step_limits(device: torch.device, tokens: int | None, seqs: int | None) -> tuple[int, int]:
    """`max_batch_tokens` and `max_num_seqs`. One that is not given keeps up with the other."""
    usual_tokens, usual_seqs = CPU_STEP if device.type == "cpu" else GPU_STEP
    tokens = tokens or max(usual_tokens, 2 * (seqs or 0))
    return tokens, min(tokens, seqs or max(usual_seqs, tokens // 2))


def default_memory(free: int, owns_gpu: bool, vocab: int, step: tuple[int, int]) -> int:
    """For the pool. Each sequence may have counts and a bias, in tables that double."""
    tokens, seqs = step
    working = 4 * vocab * (4 * seqs + _LOGIT_COPIES * GPU_LOGIT_ROWS) + tokens * _ACTIVATION_BYTES
    return int(max(0, free * DEFAULT_MEMORY_SHARE, owns_gpu * (free * OWN_GPU_SHARE - working)))


def blocks_within(kv_memory: int, platform: Platform, shape: CacheShape) -> int:
    """The most for which the whole cache fits `kv_memory`."""
    size = partial(pool_bytes, platform, shape)
    if kv_memory < size(1):
        block = size(2) - size(1)
        total = f", and with the states of one sequence it needs {size(1):,}" if size(0) else ""
        raise ValueError(f"kv_memory is {kv_memory:,} bytes, but one block takes {block:,}{total}")
    return bisect_right(range(1, 1 << 62), kv_memory, key=size)
