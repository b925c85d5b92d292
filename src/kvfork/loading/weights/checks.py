"""Checks tensors against what a model expects, and names the one that is wrong."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig


def check_unquantised(config: PreTrainedConfig, but_mxfp4: bool = False) -> None:
    for part in (config, config.get_text_config(decoder=True)):
        if given := getattr(part, "quantization_config", None):
            method = (given if isinstance(given, Mapping) else vars(given)).get("quant_method")
            method = getattr(method, "value", method)
            if but_mxfp4 and (config.model_type, method) == ("gpt_oss", "mxfp4"):
                continue
            which = f" ({method})" if method else ""
            raise ValueError(
                f"quantization_config{which} is not supported: use a checkpoint of this model "
                "in bfloat16, float16 or float32, perhaps with quantization='int8' or 'int4', "
                "or a GGUF file"
            )


def check_tensor(name: str, tensor: object, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse or not loaded: pass the whole tensor")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; the config says {shape}")
    if name.endswith((".weight", "_proj")) and (
        not tensor.is_floating_point() or tensor.itemsize < 2
    ):
        raise ValueError(f"{name} is quantised to {tensor.dtype}, which is not supported")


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
