"""From `LLM`'s arguments to a model on a backend."""

import logging
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from kvfork.runtime.backends.base import Backend, CacheShape
from kvfork.runtime.backends.native import NativeBackend, instruction_sets
from kvfork.runtime.backends.portable import TorchBackend
from kvfork.runtime.checkpoint import Checkpoint
from kvfork.runtime.machine import free_memory
from kvfork.runtime.models.base import Model
from kvfork.runtime.models.llama import TorchLlama
from kvfork.runtime.models.llama_native import NativeLlama
from kvfork.runtime.models.llama_spec import LlamaSpec
from kvfork.runtime.runner import Runner

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Of the memory that the weights leave free. The rest is for a reward model or a trainer.
DEFAULT_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class Settings:
    dtype: str
    device: str
    backend: str
    threads: int | None
    block_size: int
    kv_memory: int | None
    num_blocks: int | None


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    tokenizer: PreTrainedTokenizerBase | None
    eos_token_ids: frozenset[int]
    vocab: int
    context: int
    num_blocks: int


def load(name: str, settings: Settings) -> Loaded:
    if settings.dtype not in ("auto", *DTYPES):
        raise ValueError(f"dtype must be auto, {', '.join(DTYPES)}, not {settings.dtype!r}")
    if settings.device not in ("auto", "cpu"):
        raise ValueError(f"device must be auto or cpu, not {settings.device!r}")
    backend_name = _choose_backend(settings.backend)

    checkpoint = Checkpoint(name)
    spec = LlamaSpec.from_config(checkpoint.config)
    tokenizer, eos_token_ids = checkpoint.tokenizer(), checkpoint.eos_token_ids()
    tensors = checkpoint.tensors()
    spec = spec.fit(tensors)
    dtype = DTYPES.get(settings.dtype) or tensors["model.layers.0.mlp.up_proj.weight"].dtype
    if dtype not in DTYPES.values():
        raise ValueError(f"weights of {dtype} are not supported")

    per_block = 2 * spec.layers * spec.kv_heads * spec.head_size * settings.block_size
    num_blocks = _count_blocks(settings, per_block * dtype.itemsize, spec.size * dtype.itemsize)
    shape = CacheShape(
        spec.layers, spec.kv_heads, spec.head_size, num_blocks, settings.block_size, dtype
    )
    backend: Backend
    model: Model
    if backend_name == "torch":
        backend = TorchBackend(shape, torch.device("cpu"), settings.threads)
        model = TorchLlama(spec, backend)
    else:
        backend = NativeBackend(shape, backend_name.removeprefix("native-"), settings.threads)
        model = NativeLlama(spec, backend)
    model.load(spec.read(tensors))
    runner = Runner(model, backend)
    return Loaded(runner, tokenizer, eos_token_ids, spec.vocab, spec.context, num_blocks)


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


def _count_blocks(settings: Settings, block_bytes: int, weight_bytes: int) -> int:
    if settings.num_blocks is not None:
        return settings.num_blocks
    memory = settings.kv_memory
    if memory is None:
        memory = int(max(0, free_memory() - weight_bytes) * DEFAULT_MEMORY_SHARE)
    if memory < block_bytes:
        raise ValueError(f"kv_memory is {memory:,} bytes, but one block takes {block_bytes:,}")
    return memory // block_bytes
