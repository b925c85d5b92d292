"""From `LLM`'s arguments to a model on a backend."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from kvfork.runtime.backends.base import CacheShape
from kvfork.runtime.checkpoint import Checkpoint
from kvfork.runtime.layout import Layout, settings_of
from kvfork.runtime.models.llama_spec import EMBEDDING, HEAD, LlamaSpec
from kvfork.runtime.placement import Placement
from kvfork.runtime.runner import Runner

if TYPE_CHECKING:
    from kvfork.runtime.live import LiveModel

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Of the memory that the weights leave free. The rest is for a reward model or a trainer.
DEFAULT_MEMORY_SHARE = 0.25
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    dtype: str
    device: str
    backend: str
    threads: int | None
    block_size: int
    kv_memory: int | None
    num_blocks: int | None
    most_blocks: int | None = None  # All that the work could use, if that is known.


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    layout: Layout
    vocab: int
    context: int
    num_blocks: int
    tokenizer: PreTrainedTokenizerBase | None = None
    eos_token_ids: frozenset[int] = frozenset()


def load(model: object, settings: Settings) -> Loaded:
    """`model` is a hub id, a folder or a transformers model."""
    if settings.dtype not in ("auto", *DTYPES):
        raise ValueError(f"dtype must be auto, {', '.join(DTYPES)}, not {settings.dtype!r}")
    placement = Placement.choose(settings.device, settings.backend, settings.threads)
    if not isinstance(model, str | os.PathLike):
        return _load_live(model, settings, placement)

    checkpoint = Checkpoint(os.fspath(model))
    spec = _tuned_spec(checkpoint.config)
    model_class = None if spec else _adapted_class(checkpoint.config)
    tokenizer, eos_token_ids = checkpoint.tokenizer(), checkpoint.eos_token_ids()
    if spec:
        tensors = checkpoint.tensors()
        spec = spec.fit(tensors)
        dtype = _dtype(settings, tensors["model.layers.0.mlp.up_proj.weight"].dtype)
        loaded = _open_tuned(spec, checkpoint.config, tensors, dtype, settings, placement)
    else:
        loaded = _load_live(checkpoint.model(model_class), settings, placement)
    return replace(loaded, tokenizer=tokenizer, eos_token_ids=eos_token_ids)


def _load_live(model: object, settings: Settings, placement: Placement) -> Loaded:
    # transformers' model code is imported late: the tuned decoder starts faster without it.
    from kvfork.runtime.live import LiveModel

    live = LiveModel(model)
    dtype, spec = _dtype(settings, live.model.dtype), _tuned_spec(live.config)
    # A subclass may have a forward pass of its own.
    if spec and type(live.model).__module__.startswith("transformers.models."):
        spec = replace(spec, tied=HEAD in live.ties()).fit(live.stored)
        loaded = _open_tuned(spec, live.config, live, dtype, settings, placement)
    else:
        loaded = _open_adapted(live, dtype, settings, placement)
    return replace(loaded, eos_token_ids=live.eos_token_ids())


def _tuned_spec(config: PreTrainedConfig) -> LlamaSpec | None:
    try:
        return LlamaSpec.from_config(config)
    except ValueError:  # The adapter runs it, or says why not.
        return None


def _adapted_class(config: PreTrainedConfig) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    from kvfork.runtime.models.adapter import refusing
    from kvfork.runtime.models.survey import check_config

    with refusing(config.model_type):
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError("it is not a causal language model")
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        check_config(config, model_class)
    return model_class


def _dtype(settings: Settings, stored: torch.dtype) -> torch.dtype:
    dtype = DTYPES.get(settings.dtype, stored)
    if dtype not in DTYPES.values():
        raise ValueError(f"weights of {dtype} are not supported")
    return dtype


def _open_tuned(
    spec: LlamaSpec,
    config: PreTrainedConfig,
    tensors: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
    settings: Settings,
    placement: Placement,
) -> Loaded:
    block = CacheShape(spec.layers, spec.kv_heads, spec.head_size, 1, settings.block_size, dtype)
    shape = _size_pool(block, settings, placement.free_memory() - spec.size * dtype.itemsize)
    backend = placement.open_backend(shape)
    model = placement.open_llama(spec, backend)
    model.load(spec.read(tensors))
    layout = Layout(spec.shapes(), {HEAD: EMBEDDING} if spec.tied else {}, settings_of(config))
    runner = placement.open_runner(model, backend)
    return Loaded(runner, layout, spec.vocab, spec.context, shape.num_blocks)


def _open_adapted(
    live: "LiveModel", dtype: torch.dtype, settings: Settings, placement: Placement
) -> Loaded:
    from kvfork.runtime.models.adapter import Adapter, Network, refusing
    from kvfork.runtime.models.survey import check_config

    if settings.threads:
        torch.set_num_threads(settings.threads)
    if placement.backend.startswith("native"):
        # The layers run on PyTorch's threads, and both pools spin while they wait.
        placement = replace(placement, threads=max(1, torch.get_num_threads() // 2))
    with refusing(live.config.model_type):
        check_config(live.config, type(live.model))
        network = Network(live, placement.device, dtype)
        network.verify(placement.open_backend)
    block = CacheShape(
        len(network.scorings), network.kv_heads, network.head_size, 1, settings.block_size, dtype
    )
    shape = _size_pool(block, settings, placement.free_memory())
    backend, ties = placement.open_backend(shape), live.ties()
    shapes = {name: tuple(one.shape) for name, one in live.stored.items() if name not in ties}
    layout = Layout(shapes, ties, settings_of(live.config))
    runner = placement.open_runner(Adapter(network, backend), backend)
    return Loaded(runner, layout, network.vocab, network.context, shape.num_blocks)


def _size_pool(block: CacheShape, settings: Settings, free: int) -> CacheShape:
    values = 2 * block.layers * block.kv_heads * block.head_size * block.block_size
    count = _count_blocks(settings, values * block.dtype.itemsize, free)
    count = min(count, settings.most_blocks or count)
    if count > MAX_BLOCKS:
        raise ValueError(
            f"kv_memory or num_blocks gives {count:,} blocks; the limit is {MAX_BLOCKS:,}"
        )
    return replace(block, num_blocks=count)


def _count_blocks(settings: Settings, block_bytes: int, free: int) -> int:
    if settings.num_blocks is not None:
        return settings.num_blocks
    memory = settings.kv_memory
    if memory is None:
        memory = min(int(max(0, free) * DEFAULT_MEMORY_SHARE), MAX_BLOCKS * block_bytes)
    if memory < block_bytes:
        raise ValueError(f"kv_memory is {memory:,} bytes, but one block takes {block_bytes:,}")
    return memory // block_bytes
