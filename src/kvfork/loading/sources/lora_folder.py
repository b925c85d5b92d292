"""A LoRA as PEFT saves it, read with neither PEFT nor its base model."""

import math
import re
from collections.abc import Mapping
from typing import Any

from kvfork.arguments.checks import integer, number
from kvfork.loading.weights.lora import NotLowRankError, check_low_rank
from kvfork.loading.weights.mapped import MappedTensors
from kvfork.loading.weights.pytorch_bin import PYTORCH_BIN
from kvfork.loading.weights.repository import PEFT_CONFIG, Repository, read_json, reading
from kvfork.loading.weights.safetensors import SAFETENSORS
from kvfork.models.lora import Adapter, Factors

_FILES = {"adapter_model.safetensors": SAFETENSORS, "adapter_model.bin": PYTORCH_BIN}
# A model may have been compiled, and a `state_dict` has the adapter's name too.
_FACTOR = re.compile(r"(?:base_model\.model\.|_orig_mod\.)*(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")


def adapter_tensors(repository: Repository) -> MappedTensors:
    for name, kind in _FILES.items():
        repository.fetch(name)
        if repository.has(name):
            return MappedTensors(kind, [repository.folder / name])
    raise ValueError(f"{repository} has {PEFT_CONFIG}, but no {' or '.join(_FILES)}")


def read_lora(repository: Repository) -> Adapter:
    if not repository.has(PEFT_CONFIG):
        raise ValueError(f"{repository} has no {PEFT_CONFIG}")
    settings = read_json(repository.folder / PEFT_CONFIG)
    check_low_rank(settings)
    tensors, pairs = adapter_tensors(repository), dict[str, dict[str, Any]]()
    for name in tensors:
        if not (match := _FACTOR.fullmatch(name)) or match[1].endswith("lm_head"):
            raise NotLowRankError(f"the tensor {name}")
        if match[2] in (pair := pairs.setdefault(match[1], {})):
            raise ValueError(f"{repository} has several adapters in one file, as {name} shows")
        pair[match[2]] = tensors[name]
    if not pairs:
        raise ValueError(f"{repository} has an adapter with no tensors")
    with reading(f"the LoRA of {repository}"):
        return {f"{module}.weight": _factors(module, pairs[module], settings) for module in pairs}


def _factors(module: str, pair: Mapping[str, Any], settings: Mapping[str, Any]) -> Factors:
    for missing in {"A", "B"} - pair.keys():
        raise ValueError(f"it has no {module}.lora_{missing}.weight")
    rank = integer("r", _setting(settings, "r", "rank_pattern", module), 1)
    alpha = number("lora_alpha", _setting(settings, "lora_alpha", "alpha_pattern", module))
    if len(pair["A"]) != rank:
        raise ValueError(f"{module} has rank {len(pair['A'])}, and {PEFT_CONFIG} says {rank}")
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return Factors(pair["A"], pair["B"], scale)


def _setting(settings: Mapping[str, Any], name: str, patterns: str, module: str) -> Any:
    """A pattern is a regular expression for the last parts of a module's name."""
    for pattern, value in (settings.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return settings.get(name, 8)  # PEFT's default for both.
