"""What the launches of all kernels have in common."""

from dataclasses import dataclass
from functools import cache

import torch
from triton import next_power_of_2
from triton.runtime import driver

from kvfork.backends.triton.interpreter import INTERPRETED

# The compiler fuses a product and a sum where it sees fit, which may be elsewhere in each tile.
UNFUSED = {"enable_fp_fusion": False}
INTERPRETED_PROCESSORS = 4
_REGISTERS = 1 << 16  # Of a processor.
# In a tile of a kernel that goes over them once. The interpreter pays by the program.
_VALUES = 1 << 16 if INTERPRETED else 1 << 10


@dataclass(frozen=True)
class Chip:
    name: str
    capability: int  # As in sm_90.
    processors: int
    shared_memory: int  # That one program may have, in bytes.

    @classmethod
    @cache  # Packed products ask at each launch.
    def of(cls, device: torch.device) -> "Chip":
        if device.type != "cuda":
            return cls("interpreter", 90, INTERPRETED_PROCESSORS, 227 << 10)
        own = torch.cuda.get_device_properties(device)
        shared = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        return cls(own.name, 10 * own.major + own.minor, own.multi_processor_count, shared)


def options(warps: int, stages: int = 1, resident: int = 1) -> dict[str, object]:
    """For `resident` programs on a processor. Not told that, the assembler guesses, and spills."""
    registers = min(255, _REGISTERS // (32 * warps * resident) // 8 * 8)
    return {"num_warps": warps, "num_stages": stages, "maxnreg": registers, **UNFUSED}


def lines_per_tile(width: int, lines: int) -> int:
    """Of a power of two's `width`. On a GPU it does not depend on how many `lines` there are."""
    most = max(1, _VALUES // width)
    return min(most, int(next_power_of_2(lines))) if INTERPRETED else most
