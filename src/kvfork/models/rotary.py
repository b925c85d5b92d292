"""Rotary position embeddings as plain data, and how a config describes them.

`backends/rotary.py` works out the frequencies, since their last bits need PyTorch's float32.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Linear:
    """Every frequency is divided by the factor."""

    factor: float


@dataclass(frozen=True)
class Llama3:
    """Pairs that turn under `low` times in the original context are slowed; over `high`, not."""

    factor: float
    low: float
    high: float
    original: int


@dataclass(frozen=True)
class Yarn:
    """Pairs up to number `first` keep their frequency, and those from `last` on are slowed."""

    factor: float
    first: float
    last: float


@dataclass(frozen=True)
class LongRope:
    """Each pair is slowed by a factor of its own."""

    factors: tuple[float, ...]


@dataclass(frozen=True)
class RotarySpec:
    """Of a head's first `size` dimensions, i turns with i + size / 2 at theta^(-2i / size)."""

    size: int
    theta: float
    scaling: Linear | Llama3 | Yarn | LongRope | None = None
    scale: float = 1.0  # Of the cosines and sines.
    turning: int | None = None  # Pairs past this many have a frequency of 0.


# `dynamic` changes with the sequence's length, so a block's keys would depend on what follows.
_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "yarn": (
        "factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
        "truncate",
    ),
}  # fmt: skip
_ORIGINAL = "original_max_position_embeddings"
# The sections give each pair to time, height or width, which are all equal in text.
_COMMON = (
    "rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL,
    "max_position_embeddings", "mrope_section", "mrope_interleaved",
)  # fmt: skip


def rotary_of(
    rope: Mapping[str, Any], head_size: int, context: int, *, partial: bool = False
) -> RotarySpec:
    """`rope` is transformers' `rope_parameters`. `partial` allows rotating part of a head."""
    kind, theta, share = rope["rope_type"], rope["rope_theta"], rope.get("partial_rotary_factor", 1)
    if kind not in _SETTINGS:
        raise ValueError(f"rope_type {kind!r} is not supported; kvfork runs {', '.join(_SETTINGS)}")
    if unknown := rope.keys() - {*_COMMON, *_SETTINGS[kind]}:
        raise ValueError(f"rope_parameters has {min(unknown)}, which kvfork does not know")
    if share != 1 and not partial and kind != "proportional":
        raise ValueError(f"partial_rotary_factor {share!r} is not supported in this family")
    size = head_size if kind == "proportional" else int(head_size * share)
    if size % 2 or not 0 < size <= head_size:
        raise ValueError(f"head_dim leaves {size} dimensions to rotate, which make no pairs")
    original = rope.get(_ORIGINAL, context)
    factor = rope.get("factor") or context / original
    match kind:
        case "linear":
            return RotarySpec(size, theta, Linear(rope["factor"]))
        case "proportional":
            turning = int(share * size // 2)
            return RotarySpec(size, theta, Linear(rope.get("factor", 1.0)), turning=turning)
        case "llama3":
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            return RotarySpec(size, theta, Llama3(factor, *bounds, original))
        case "longrope":
            if len(rope["short_factor"]) != size // 2:
                raise ValueError(f"short_factor must have {size // 2} entries")
            usual = math.sqrt(1 + math.log(max(1, factor)) / math.log(original))
            scale = rope.get("attention_factor") or usual
            return RotarySpec(size, theta, LongRope(tuple(rope["short_factor"])), scale)
        case "yarn":
            return _yarn(rope, size, factor, original)
    return RotarySpec(size, theta)


def context_with(rope: Mapping[str, Any], context: int) -> int:
    """The tokens that a model takes, where its config says `context`."""
    original: int = rope.get(_ORIGINAL, context)
    if rope.get("rope_type") == "longrope":  # Past that, all of its frequencies change.
        return min(context, original)
    if rope.get("rope_type") == "yarn":  # People add it to a config, and leave the rest alone.
        return max(context, int(original * (rope.get("factor") or 1)))
    return context


def _yarn(rope: Mapping[str, Any], size: int, factor: float, original: int) -> RotarySpec:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(1, factor)) + 1.0

    def pair_that_turns(times: float) -> float:
        return size * math.log(original / (times * 2 * math.pi)) / (2 * math.log(theta))

    theta, weights = rope["rope_theta"], (rope.get("mscale"), rope.get("mscale_all_dim"))
    usual = gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1)
    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    scaling = Yarn(factor, first, last + 0.001 * (first == last))
    return RotarySpec(size, theta, scaling, rope.get("attention_factor") or usual)
