"""Checks tensors against what a model expects, and names the one that is wrong."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig


def quantization_config(config: PreTrainedConfig) -> Any:
    for part in (config, config.get_text_config(decoder=True)):
        if given := getattr(part, "quantization_config", None):
            return vars(given) if hasattr(given, "quant_method") else given
    return None


def check_unquantised(config: PreTrainedConfig, what: str, advice: str) -> None:
    if given := quantization_config(config):
        method = given.get("quant_method") if isinstance(given, Mapping) else None
        which = f" ({getattr(method, 'value', method)})" if method else ""
        raise ValueError(f"quantization_config{which} is not supported in {what}: {advice}")


def named_pairs(weights: Any, other_kinds: str) -> Iterator[tuple[str, Any]]:
    """Of a dict, or of pairs, one at a time. `other_kinds` are those that the caller takes too."""
    refusal = TypeError(
        f"weights must be {other_kinds}, a dict or (name, tensor) pairs, "
        f"not {type(weights).__name__}"
    )

    def checked(pair: object) -> tuple[str, Any]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise refusal
        return str(pair[0]), pair[1]

    if hasattr(weights, "keys"):
        return ((str(name), weights[name]) for name in weights.keys())  # noqa: SIM118
    if not isinstance(weights, Iterable):
        raise refusal
    return map(checked, weights)  # A loop would hold each tensor while the next is made.


def dense(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse or not loaded: pass the whole tensor")
    return tensor


def check_tensor(name: str, given: object, shape: tuple[int, ...]) -> None:
    tensor = dense(name, given)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; the config says {shape}")
    if name.endswith((".weight", "_proj")) and (
        not tensor.is_floating_point() or tensor.itemsize < 2
    ):
        raise ValueError(f"{name} is quantised to {tensor.dtype}, and has no scales")


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for a sharded one, and in the same order."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def equal(a: Tensor, b: Tensor) -> bool:
    a = whole(a)
    b = whole(b).to(a)
    return a.is_set_to(b) or torch.equal(a, b)
