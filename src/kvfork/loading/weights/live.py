"""A transformers model that is already in memory. It is only ever read."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)

from kvfork.loading.weights.base import SpecWeights, eos_in
from kvfork.loading.weights.checks import check_tensor, check_unquantised, whole
from kvfork.loading.weights.lora import CHECKPOINTED, head_of, matrix_shape
from kvfork.loading.weights.names import Names
from kvfork.models.classifier import SEQUENCE, TOKEN, classifies
from kvfork.models.families import WRAPPERS
from kvfork.models.lora import Adapter
from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec

_KNOWN_PACKAGES = ("torch", "transformers", "peft")
_CLASSIFIERS = {
    SEQUENCE: MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    TOKEN: MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}
_HARMLESS = re.compile(
    r"^(transformers|torch\.distributed\.fsdp)\b|:make_inputs_require_grad"
    r"|^trl\..*:cast_(forward_to_fp32|outputs_to_original_dtype)$"
)


class LiveModel(Mapping[str, Tensor]):
    """Its weights under their plain names, each gathered as it is asked for if it is sharded.

    PEFT's active LoRAs are its `adapter`. What cannot run unmerged is merged into copies.
    """

    def __init__(self, model: object) -> None:
        self.model: Any = _unwrap(model)
        self.config = self.model.config
        self.model_class: Any = _class_of(self.model)
        self.architecture = _architecture_of(self.model)
        self.adapter = Adapter()
        self.spec: ModelSpec | None = None
        self.stored: dict[str, Tensor] = {}  # As the model holds them, without adapters.
        self.constants: dict[str, Tensor] = {}  # Buffers that no checkpoint has.
        self._adapted: dict[str, tuple[nn.Module, str]] = {}
        self.alters_base = False  # Its tensors hold a part of what an adapter does.
        self._head = head_of(self.model)
        self._check_unchanged()
        self._collect(self.model, "")
        if any(tensor.is_meta for tensor in self.stored.values()):
            raise ValueError("the model has weights on the meta device: load them")

    def __getitem__(self, name: str) -> Tensor:
        if name in self._adapted:
            from kvfork.loading.weights.peft import merge

            return merge(*self._adapted[name])
        return whole(self.stored[name])

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def merges(self) -> bool:
        return bool(self._adapted)

    def frozen(self) -> list[str]:
        """The tensors that the training of its `adapter` leaves alone."""
        kept = (name for name in self.stored if self.adapter and name not in self._adapted)
        return [name for name in kept if not self.stored[name].requires_grad]

    @property
    def dtype(self) -> torch.dtype:
        """What holds its weights without loss. 16 bits would round a merged adapter away."""
        return torch.float32 if self.merges else self.model.dtype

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
        return eos_in(self.generation_config().get("eos_token_id"), self.config)

    def generation_config(self) -> dict[str, Any]:
        config = getattr(self.model, "generation_config", None)
        return {} if config is None else dict(vars(config))

    def suppressed_token_ids(self) -> frozenset[int]:
        return frozenset()

    def for_spec(self, spec: ModelSpec) -> SpecWeights:
        found, extra = Names(spec).match(self)
        if extra:  # Its forward pass may use it.
            raise ValueError(f"the model has a tensor {extra[0]} that its config does not")
        if spec.head:
            head, embedding = (found.get(x.weight.name, "") for x in (spec.head, spec.embedding))
            spec = replace(spec, tied=self.ties().get(head) == embedding)
        for name, shape in spec.shapes().items():
            if name not in found:
                raise ValueError(f"the model has no tensor {name}")
            check_tensor(found[name], self.stored[found[name]], shape)
        pieces = (Piece(name, self[found[name]]) for name in spec.shapes())
        return SpecWeights(spec, pieces, self.dtype, live=self)

    def for_fallback(self, model_class: Any) -> Self:
        return self

    def _collect(self, module: nn.Module, prefix: str) -> None:
        module = module._modules.get(CHECKPOINTED[1:]) or module
        if hasattr(module, "active_adapters") and _package(_class_of(module)) == "peft":
            module = self._take_adapters(module, prefix)
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                constant = name in module._non_persistent_buffers_set
                (self.constants if constant else self.stored)[prefix + name] = tensor
        for name, child in module._modules.items():
            if child is not None:
                self._collect(child, f"{prefix}{name}.")

    def _take_adapters(self, wrapper: nn.Module, prefix: str) -> nn.Module:
        """Returns the plain module."""
        from kvfork.loading.weights.peft import acts, look_through, low_rank, replaces

        module, layer = look_through(wrapper)
        self.alters_base |= replaces(wrapper)
        if layer is None:
            return module
        if wrapper is not self._head and matrix_shape(prefix, module) and not acts(layer):
            return module
        if wrapper is not self._head and (factors := low_rank(prefix, layer)):
            self.adapter[f"{prefix}weight"] = factors
        else:  # Even if it does nothing now, so that what is tied stays the same.
            self.alters_base |= acts(layer)
            self._adapted |= {prefix + name: (layer, name) for name in module.state_dict()}
        return module

    def _check_unchanged(self) -> None:
        """Only weights are copied, so code that was added to the model would be left out."""
        check_unquantised(self.config, "a loaded model", "pass its folder or its hub id")
        known = (*_KNOWN_PACKAGES, _package(self.model_class))
        for name, module in self.model.named_modules():
            where = name or "the model"
            if _package(_class_of(module)) not in known:
                raise ValueError(f"{where} is a {type(module).__name__}, which kvfork cannot run")
            # accelerate wraps `forward` to move tensors, and the outermost one to cast them.
            replaced = name and "forward" in vars(module) and not hasattr(module, "_hf_hook")
            if replaced and not _is_harmless(module.forward):
                raise ValueError(f"{where} has its forward replaced, which kvfork cannot run")
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                if not _is_harmless(hook):
                    raise ValueError(f"{where} has a forward hook, which kvfork cannot run: {hook}")


def lora_of(model: object) -> Adapter:
    """The active LoRA of a PEFT model. Its base may be anything, even quantised."""
    if not hasattr(plain := _unwrap(model), "peft_config"):
        raise ValueError("the model has no LoRA: it is not a PEFT model")
    from kvfork.loading.weights.peft import adapter_of

    return adapter_of(plain)


def class_for(config: PreTrainedConfig, architecture: str, *, wrapped: bool = False) -> Any:
    """transformers' class with that kind of head. `wrapped` prefers one with all its towers."""
    if classifies(architecture):
        for kind, heads in _CLASSIFIERS.items():
            if architecture.endswith(kind) and type(config) in heads:
                return heads[type(config)]
        raise ValueError(f"transformers has no class like {architecture} for it")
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
    if isinstance(model, nn.Module) and "_fsdp_wrapped_module" in model._modules:
        raise ValueError(
            "FullyShardedDataParallel hides its tensors: shard the model with fully_shard (FSDP2), "
            "or pass its state_dict"
        )
    if "peft" in sys.modules:
        from kvfork.loading.weights.peft import base_model

        if (base := base_model(model)) is not model and "_orig_mod" in base._modules:
            return _unwrap(base)
        model = base
    headed = isinstance(model, GenerationMixin) or _architecture_of(model)
    if not (isinstance(model, PreTrainedModel) and headed):
        raise TypeError(
            "model must be a transformers model that generates text or has a classification head, "
            f"not {type(model).__name__}"
        )
    return model


def _architecture_of(model: object) -> str:
    """The most general of its classes that names a classification head, or nothing.

    Its config may still name the class of the checkpoint that it began from.
    """
    names = [one.__name__ for one in type(model).__mro__ if issubclass(one, PreTrainedModel)]
    return next(filter(classifies, reversed(names)), "")


def _class_of(module: nn.Module) -> type:
    """`fully_shard` gives a module a new class, which derives from its own and from a mixin."""
    *others, last = type(module).__bases__
    return last if others and others[0].__name__ == "FSDPModule" else type(module)


def _package(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_harmless(hook: object) -> bool:
    """They record outputs, gather shards, prepare gradient checkpointing, or only cast."""
    place = f"{getattr(hook, '__module__', '')}:{getattr(hook, '__name__', '')}"
    return bool(_HARMLESS.search(place))
