"""Handing work to a device, from any thread and without waiting for it."""

import ctypes
import sys
import threading
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

_PAUSE_SOFT = 1
# PyDLL keeps the GIL, so that no other thread runs, and perhaps forks, in the middle of a call.
_symbols = ctypes.PyDLL(None) if sys.platform == "linux" else None
_pause_openmp = getattr(_symbols, "omp_pause_resource_all", None)
# CUDA allows a process one graph capture at a time, and meanwhile no wait for the whole device.
whole_device = threading.RLock()


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    # A plain `to` waits for all queued work. PyTorch keeps the pinned copy until it is read.
    return tensor.pin_memory().to(device, non_blocking=True)


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs use the thread's current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def finish_queued(device: torch.device) -> None:
    """Wait for this thread's stream, before another thread uses the tensors that it writes."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def empty_cache() -> None:
    with whole_device:
        torch.cuda.empty_cache()


def use_threads(count: int | None) -> None:
    """Each thread that has used PyTorch keeps its own count, whatever another one sets."""
    if count and torch.get_num_threads() != count:
        torch.set_num_threads(count)


def dismiss_workers() -> None:
    """End this thread's idle OpenMP workers. PyTorch starts others when it next needs them.

    With more workers than processors, GNU OpenMP has them sleep between operators and not spin,
    which costs the thread that is computing a sixth of its speed.
    """
    if _pause_openmp:
        _pause_openmp(_PAUSE_SOFT)
