"""Where a model runs: the device, and the backend on it."""

import logging
from dataclasses import dataclass

import torch

from kvfork.runtime.backends.base import Backend, CacheShape
from kvfork.runtime.backends.native import NativeBackend, instruction_sets
from kvfork.runtime.backends.portable import TorchBackend
from kvfork.runtime.machine import free_memory
from kvfork.runtime.models.base import Model
from kvfork.runtime.models.llama import TorchLlama
from kvfork.runtime.models.llama_native import NativeLlama
from kvfork.runtime.models.llama_spec import LlamaSpec


@dataclass(frozen=True)
class Placement:
    device: torch.device
    backend: str
    threads: int | None

    @classmethod
    def choose(cls, device: str, backend: str, threads: int | None) -> "Placement":
        if device not in ("auto", "cpu"):
            raise ValueError(f"device must be auto or cpu, not {device!r}")
        return cls(torch.device("cpu"), _choose_backend(backend), threads)

    def free_memory(self) -> int:
        return free_memory()

    def open_backend(self, shape: CacheShape) -> Backend:
        if self.backend == "torch":
            return TorchBackend(shape, self.device, self.threads)
        return NativeBackend(shape, self.backend.removeprefix("native-"), self.threads)

    def open_llama(self, spec: LlamaSpec, backend: Backend) -> Model:
        if isinstance(backend, NativeBackend):
            return NativeLlama(spec, backend)
        return TorchLlama(spec, backend)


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
        choices = ", ".join(["auto", "torch", *(["native"] if native else []), *native])
        raise ValueError(f"backend {name!r} is not available here; choose from {choices}")
    return name
