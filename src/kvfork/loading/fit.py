"""Refuses weights that a device has no room for, and says what it would have room for."""

import psutil
import torch

from kvfork.backends.platform import Platform
from kvfork.backends.sizing import free_memory_on
from kvfork.models.quantization import as_floats, quantised, stored_formats
from kvfork.models.spec import ModelSpec


def room_on(device: torch.device) -> int:
    return free_memory_on(device) + (psutil.swap_memory().free if device.type == "cpu" else 0)


def check_fits(spec: ModelSpec, dtype: torch.dtype, platform: Platform, given: ModelSpec) -> None:
    """`given` is the model as its files have it, and `spec` as it is to run."""
    needed, free = platform.weight_bytes(spec, dtype), room_on(platform.device)
    if needed <= free:
        return
    stored = bool(stored_formats(given))
    ways = {"its weights as they are stored" if stored else "dtype='bfloat16'": given}
    for name in "int8", "int4":
        way = "its 16-bit checkpoint with " * stored + f"quantization={name!r}"
        ways[way] = quantised(as_floats(given), name)
    sizes = {way: platform.weight_bytes(one, torch.bfloat16) for way, one in ways.items()}
    fitting = [f"{way} ({_size(size)})" for way, size in sizes.items() if size <= free]
    advice = f"These would fit, though the cache needs room too: {'; '.join(fitting)}"
    if not fitting:
        advice = f"Even in 4 bits they take {_size(min(sizes.values()))}: choose a smaller model"
    raise too_large(needed, free, platform.device, advice)


def too_large(needed: int, free: int, device: torch.device, advice: str) -> MemoryError:
    return MemoryError(
        f"the model's weights take {_size(needed)}, and {device} has {_size(free)} free. {advice}"
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
