"""A transformers model that is already in memory. It is only ever read."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)

from kvfork.loading.weights.base import SpecWeights, eos_in
from kvfork.loading.weights.checks import check_tensor, check_unquantised
from kvfork.loading.weights.names import Names
from kvfork.models.families import WRAPPERS
from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec

_KNOWN_PACKAGES = ("torch", "transformers", "peft")


class LiveModel(Mapping[str, Tensor]):
    """Its weights under their plain names, with PEFT's active adapters merged into copies."""

    def __init__(self, model: object) -> None:
        self.model: Any = _unwrap(model)
        self.config = self.model.config
        self.model_class: type | None = type(self.model)
        self.spec: ModelSpec | None = None
        self.stored: dict[str, Tensor] = {}  # As the model holds them, without adapters.
        self.constants: dict[str, Tensor] = {}  # Buffers that no checkpoint has.
        self._adapted: dict[str, tuple[nn.Module, str]] = {}
        self._check_unchanged()
        self._collect(self.model, "")

    def __getitem__(self, name: str) -> Tensor:
        if name in self._adapted:
            from kvfork.loading.weights.peft import merge

            return merge(*self._adapted[name])
        return self.stored[name].detach()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def has_adapters(self) -> bool:
        return bool(self._adapted)

    @property
    def dtype(self) -> torch.dtype:
        """What holds its weights without loss. 16 bits would round a young adapter away."""
        return torch.float32 if self.has_adapters else self.model.dtype

    def ties(self) -> dict[str, str]:
        """For each tensor that is an earlier one under another name, that earlier name."""
        first: dict[int, str] = {}
        return {
            name: first[id(tensor)]
            for name, tensor in self.stored.items()
            if name not in self._adapted and first.setdefault(id(tensor), name) != name
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor, under its first name."""
        ties = self.ties()
        return {name: tuple(one.shape) for name, one in self.stored.items() if name not in ties}

    def tokenizer(self) -> None:
        return None

    def eos_token_ids(self) -> frozenset[int]:
        return eos_in(self.model.generation_config.eos_token_id, self.config)

    def suppressed_token_ids(self) -> frozenset[int]:
        return frozenset()

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        found, extra = Names(spec).match(self)
        if extra:  # Its forward pass may use it.
            raise ValueError(f"the model has a tensor {extra[0]} that its config does not")
        head, embedding = (found.get(one.weight.name, "") for one in (spec.head, spec.embedding))
        spec = replace(spec, tied=self.ties().get(head) == embedding)
        for name, shape in spec.shapes().items():
            if name not in found:
                raise ValueError(f"the model has no tensor {name}")
            check_tensor(found[name], self.stored[found[name]], shape)
        pieces = (Piece(name, self[found[name]]) for name in spec.shapes())
        return SpecWeights(spec, pieces, self.dtype)

    def for_fallback(self, model_class: Any) -> Self:
        return self

    def _collect(self, module: nn.Module, prefix: str) -> None:
        if "peft" in sys.modules:  # Otherwise there is no layer of its making.
            from kvfork.loading.weights.peft import look_through

            module, adapted = look_through(module)
            if adapted is not None:
                self._adapted |= {prefix + name: (adapted, name) for name in module.state_dict()}
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                constant = name in module._non_persistent_buffers_set
                (self.constants if constant else self.stored)[prefix + name] = tensor
        for name, child in module._modules.items():
            if child is not None:
                self._collect(child, f"{prefix}{name}.")

    def _check_unchanged(self) -> None:
        """Only weights are copied, so code that was added to the model would be left out."""
        check_unquantised(self.config)
        known = (*_KNOWN_PACKAGES, _package(type(self.model)))
        for name, module in self.model.named_modules():
            where = name or "the model"
            if _package(type(module)) not in known:
                raise ValueError(f"{where} is a {type(module).__name__}, which kvfork cannot run")
            # accelerate wraps `forward` to move tensors, and the outermost one to cast them.
            if name and "forward" in vars(module) and not hasattr(module, "_hf_hook"):
                raise ValueError(f"{where} has its forward replaced, which kvfork cannot run")
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                if not _is_harmless(hook):
                    raise ValueError(f"{where} has a forward hook, which kvfork cannot run: {hook}")


def class_for(config: PreTrainedConfig, *, wrapped: bool = False) -> Any:
    """transformers' class that generates text. `wrapped` prefers the one with all its towers."""
    mappings = [MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.model_type in WRAPPERS:
        mappings.insert(0 if wrapped else 1, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError("it is not a causal language model")


def _unwrap(model: object) -> PreTrainedModel:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrap(model.module)
    if isinstance(model, nn.Module) and "_orig_mod" in model._modules:  # From torch.compile.
        return _unwrap(model._orig_mod)
    if "peft" in sys.modules:
        from kvfork.loading.weights.peft import base_model

        model = base_model(model)
    if not (isinstance(model, PreTrainedModel) and isinstance(model, GenerationMixin)):
        raise TypeError(
            f"model must be a transformers model that generates text, not {type(model).__name__}"
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("the model has weights on the meta device: load them")
    return model


def _package(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_harmless(hook: object) -> bool:
    """transformers' hooks record outputs, and trainers add one for gradient checkpointing."""
    name = getattr(hook, "__name__", "")
    return _package(hook) == "transformers" or name.startswith("make_inputs_require_grad")
