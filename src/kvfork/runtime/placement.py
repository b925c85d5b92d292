"""Where a model runs: the device, and the backend on it."""

import logging
import re
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from kvfork.runtime.backends.base import Backend, CacheShape, DeviceBackend
from kvfork.runtime.backends.native import NativeBackend, instruction_sets
from kvfork.runtime.backends.portable import TorchBackend
from kvfork.runtime.device_runner import DeviceRunner
from kvfork.runtime.machine import free_memory
from kvfork.runtime.models.base import Model
from kvfork.runtime.models.llama import TorchLlama
from kvfork.runtime.models.llama_native import NativeLlama
from kvfork.runtime.models.llama_spec import LlamaSpec
from kvfork.runtime.runner import Runner

# "auto" does not choose them until all of benchmarks/gpu.py has passed on a GPU.
TRITON_BACKENDS = ("triton", "triton-graphs")


@dataclass(frozen=True)
class Placement:
    device: torch.device
    backend: str
    threads: int | None

    @classmethod
    def choose(cls, device: str, backend: str, threads: int | None) -> "Placement":
        native = str(backend).startswith("native")
        if device == "auto":
            device = "cuda" if not native and torch.cuda.is_available() else "cpu"
        chosen = _choose_device(device)
        if backend in TRITON_BACKENDS:
            _check_triton(chosen)
        elif chosen.type == "cpu":
            backend = _choose_backend(backend)
        elif backend in ("auto", "torch"):
            backend = "torch"
        else:
            choices = ", ".join(["auto", "torch", *TRITON_BACKENDS])
            raise ValueError(f"backend {backend!r} does not run on a GPU; choose from {choices}")
        return cls(chosen, backend, threads)

    def free_memory(self) -> int:
        if self.device.type == "cpu":
            return free_memory()
        torch.cuda.empty_cache()  # The driver counts what PyTorch keeps for reuse as taken.
        return torch.cuda.mem_get_info(self.device)[0]

    def open_backend(self, shape: CacheShape) -> Backend:
        if self.backend == "torch":
            return TorchBackend(shape, self.device, self.threads)
        if self.backend in TRITON_BACKENDS:
            from kvfork.runtime.gpu.backend import TritonBackend

            return TritonBackend(shape, self.device, self.threads, self.backend)
        return NativeBackend(shape, self.backend.removeprefix("native-"), self.threads)

    def open_llama(self, spec: LlamaSpec, backend: Backend) -> Model:
        if isinstance(backend, NativeBackend):
            return NativeLlama(spec, backend)
        if self.backend in TRITON_BACKENDS:
            from kvfork.runtime.gpu.backend import TritonBackend
            from kvfork.runtime.gpu.graphs import GraphedLlama
            from kvfork.runtime.gpu.llama import TritonLlama

            assert isinstance(backend, TritonBackend)
            return (TritonLlama if self.backend == "triton" else GraphedLlama)(spec, backend)
        return TorchLlama(spec, backend)

    def open_runner(self, model: Model, backend: Backend) -> Runner:
        if not isinstance(backend, DeviceBackend):
            return Runner(model, backend)
        if self.backend == "triton-graphs":
            from kvfork.runtime.gpu.graphs import GraphedLlama
            from kvfork.runtime.gpu.lookahead import LookaheadRunner

            if isinstance(model, GraphedLlama):
                return LookaheadRunner(model, backend)
        return DeviceRunner(model, backend)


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
    from kvfork.runtime.gpu.interpreter import INTERPRETED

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


def _choose_backend(name: str) -> str:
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
