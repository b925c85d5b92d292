"""Chooses a device, and the backend on it."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from kvfork.backends.cpu.backend import instruction_sets
from kvfork.backends.cpu.platform import NativePlatform
from kvfork.backends.platform import Platform
from kvfork.backends.torch.platform import TorchPlatform

TRITON_BACKENDS = ("triton", "triton-graphs")


def choose_platform(device: str, backend: str, threads: int | None = None) -> Platform:
    native = str(backend).startswith("native")
    if device == "auto":
        device = "cuda" if not native and torch.cuda.is_available() else "cpu"
    chosen = _choose_device(device)
    if backend in TRITON_BACKENDS:
        _check_triton(chosen)
        from kvfork.backends.triton.platform import TritonPlatform

        return TritonPlatform(chosen, threads, graphs=backend == "triton-graphs")
    if chosen.type == "cpu":
        if (name := _choose_cpu_backend(backend)) != "torch":
            return NativePlatform(name.removeprefix("native-"), threads)
    elif backend not in ("auto", "torch"):
        choices = ", ".join(["auto", "torch", *TRITON_BACKENDS])
        raise ValueError(f"backend {backend!r} does not run on a GPU; choose from {choices}")
    return TorchPlatform(chosen, threads)


def faster_than(platform: Platform, threads: int | None) -> Callable[[], Platform] | None:
    """What makes the one that "auto" tries on a GPU. That raises if it cannot run there."""
    if platform.device.type == "cpu":
        return None
    return partial(choose_platform, str(platform.device), "triton-graphs", threads)


def with_one_tile(platform: Platform) -> Platform:
    """The slower form of what `faster_than` made, in which a row meets one kernel in any batch."""
    from kvfork.backends.triton.platform import TritonPlatform

    assert isinstance(platform, TritonPlatform)
    return replace(platform, one_tile=True)


def _choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {name!r}, but PyTorch {torch.__version__} finds no CUDA GPU")
    # Fixed now, since each thread has a current GPU of its own.
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {name!r}, but the last GPU here is cuda:{count - 1}")
    return torch.device("cuda", index)


def _check_triton(device: torch.device) -> None:
    if find_spec("triton") is None:
        raise ValueError("the triton backend needs Triton, from the extra kvfork[triton]")
    from kvfork.backends.triton.interpreter import INTERPRETED

    if device.type == "cpu":
        if not INTERPRETED:
            raise ValueError(
                "the triton backend needs a CUDA GPU; to test it on a CPU, slowly, start Python "
                "with TRITON_INTERPRET=1"
            )
    elif INTERPRETED:
        raise ValueError("the triton backend cannot use the GPU while TRITON_INTERPRET is set")
    elif (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        found = ".".join(map(str, capability))
        raise ValueError(f"the triton backend needs compute capability 8.0 or more, not {found}")


def _choose_cpu_backend(name: str) -> str:
    if name == "torch":
        return name
    native = [f"native-{isa}" for isa in instruction_sets()]
    if native and name in ("auto", "native"):
        return native[0]
    if name == "auto":
        logging.getLogger("kvfork").warning(
            "kvfork was installed without its native kernels, so it runs the slower torch "
            "backend. Install a C++ compiler, then kvfork again."
        )
        return "torch"
    if name not in native:
        natives = ["native", *native] if native else []
        choices = ", ".join(["auto", "torch", *natives, *TRITON_BACKENDS])
        raise ValueError(f"backend {name!r} is not available here; choose from {choices}")
    return name
