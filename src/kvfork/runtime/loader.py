"""From `LLM`'s arguments to a model on a backend."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from kvfork.runtime.backends.base import CacheShape
from kvfork.runtime.checkpoint import Checkpoint
from kvfork.runtime.models.llama_spec import LlamaSpec
from kvfork.runtime.placement import Placement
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
    placement = Placement.choose(settings.device, settings.backend, settings.threads)

    checkpoint = Checkpoint(name)
    spec = LlamaSpec.from_config(checkpoint.config)
    tokenizer, eos_token_ids = checkpoint.tokenizer(), checkpoint.eos_token_ids()
    tensors = checkpoint.tensors()
    spec = spec.fit(tensors)
    dtype = DTYPES.get(settings.dtype) or tensors["model.layers.0.mlp.up_proj.weight"].dtype
    if dtype not in DTYPES.values():
        raise ValueError(f"weights of {dtype} are not supported")

    per_block = 2 * spec.layers * spec.kv_heads * spec.head_size * settings.block_size
    free = placement.free_memory() - spec.size * dtype.itemsize
    num_blocks = _count_blocks(settings, per_block * dtype.itemsize, free)
    shape = CacheShape(
        spec.layers, spec.kv_heads, spec.head_size, num_blocks, settings.block_size, dtype
    )
    backend = placement.open_backend(shape)
    model = placement.open_llama(spec, backend)
    model.load(spec.read(tensors))
    runner = Runner(model, backend)
    return Loaded(runner, tokenizer, eos_token_ids, spec.vocab, spec.context, num_blocks)


def _count_blocks(settings: Settings, block_bytes: int, free: int) -> int:
    if settings.num_blocks is not None:
        return settings.num_blocks
    memory = settings.kv_memory
    if memory is None:
        memory = int(max(0, free) * DEFAULT_MEMORY_SHARE)
    if memory < block_bytes:
        raise ValueError(f"kv_memory is {memory:,} bytes, but one block takes {block_bytes:,}")
    return memory // block_bytes
