"""What a config's `quantization_config` says of a checkpoint. It imports no torch, for the planner.

The tensors have the last word on which matrices are quantised, and in which of its schemes.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvfork.arguments.checks import integer
from kvfork.models.formats import scaled_format
from kvfork.models.quantization import steering
from kvfork.models.spec import ModelSpec, Weight, map_weights

# What vLLM's `quantization` calls each method.
METHOD_NAMES = {
    "awq": ("awq", "awq_marlin", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "mxfp4": ("mxfp4",),
    "gguf": ("gguf",),
}
_Settings = Mapping[str, Any]


class Scheme(NamedTuple):
    codes: str  # As for `scaled_format`, or NVFP4 or MXFP4.
    span: int  # The inputs that share a scale. 0 is all of them.
    height: int = 1  # Likewise the outputs.
    zeros: bool = False
    targets: tuple[str, ...] = ("",)  # Patterns found in the names of its modules.

    @property
    def bits(self) -> int:
        return 4 if self.codes.endswith("4") else 8

    def scales_for(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // (self.height or outputs)), -(-inputs // (self.span or inputs))

    def format(self, scales: str) -> str:
        if self.codes.endswith("FP4"):
            return self.codes
        return scaled_format(self.codes, self.span, scales, self.zeros)


@dataclass(frozen=True)
class Quantisation:
    method: str
    schemes: tuple[Scheme, ...]
    ignored: tuple[str, ...] = ()  # Patterns found in the names of modules that stay floats.
    zeros_less_one: bool = False  # As in GPTQ's first format.

    @classmethod
    def of(cls, settings: object) -> "Quantisation":
        method = settings.get("quant_method") if isinstance(settings, Mapping) else None
        method = str(getattr(method, "value", method)).lower()
        if not isinstance(settings, Mapping) or method not in _METHODS:
            raise ValueError(
                f"quantization_config ({method}) is not supported: use a checkpoint of this model "
                "in FP8, AWQ, GPTQ, compressed-tensors or 16 bits, or a GGUF file"
            )
        try:
            return _METHODS[method](method, settings)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"quantization_config ({method}) cannot be run: {cause}") from None

    def smallest(self, spec: ModelSpec) -> ModelSpec:
        """As if it left no matrix out. Its patterns may be of other names than the spec has."""
        least = sorted(self.schemes, key=lambda scheme: (scheme.bits, -(scheme.span or 1 << 30)))
        schemes = tuple(one._replace(targets=("",)) for one in least[:1])
        return Quantisation(self.method, schemes).expected(spec)

    def expected(self, spec: ModelSpec) -> ModelSpec:
        """With the formats that its matrices should have, going by the config alone."""
        floats = {spec.embedding.weight, *steering(spec)}
        floats |= {spec.layer_inputs.embedding.weight} if spec.layer_inputs else set()

        def change(weight: Weight) -> Weight:
            if not weight.matrix or weight in floats:
                return weight
            module = weight.name.removesuffix(".weight")
            if len(weight.stored) == 3:
                module = ".0.".join(module.replace("gate_up", "up").rsplit(".", 1))
            if _found(self.ignored, module):
                return weight
            scheme = next((one for one in self.schemes if _found(one.targets, module)), None)
            scales = "float32" if scheme and scheme.codes.startswith("FP8") else "float16"
            return replace(weight, format=scheme.format(scales)) if scheme else weight

        try:
            return map_weights(spec, change)
        except re.error as error:
            raise ValueError(f"quantization_config has a bad pattern: {error}") from None


def _found(patterns: Iterable[str], module: str) -> bool:
    return any(re.search(pattern, module) for pattern in patterns)


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = ", ".join(str(one) for one in supported if one) or "none"
        raise ValueError(f"{name} is {value!r:.100}, and kvfork reads {choices}")


def _left_out(settings: _Settings) -> tuple[str, ...]:
    names = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ()
    own = (rf"(^|\.){re.escape(name).replace(re.escape('*'), '.*')}($|\.)" for name in names)
    return *own, *(() if settings.get("lm_head") else ("^lm_head$",))


def _integers(settings: _Settings, *bits: int) -> Scheme:
    _require("bits", own := settings.get("bits", settings.get("w_bit", 4)), *bits)
    span = integer("group_size", settings.get("group_size", settings.get("q_group_size", 128)), -1)
    return Scheme(f"U{own}", max(0, span), zeros=True)


def _awq(method: str, settings: _Settings) -> Quantisation:
    for name in "version", "format", "checkpoint_format":
        _require(name, str(settings.get(name) or "gemm").lower(), "gemm")
    _require("zero_point", settings.get("zero_point", True), True)
    return Quantisation(method, (_integers(settings, 4),), _left_out(settings))


def _gptq(method: str, settings: _Settings) -> Quantisation:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    _require("checkpoint_format", layout, "gptq", "gptq_v2")
    for name in "is_marlin_format", "rotation", "adapter":
        _require(name, settings.get(name) or None, None)
    schemes, ignored = [], list(_left_out(settings))
    for pattern, changes in (settings.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            ignored.append(f"^(?:{pattern[2:]})")
        else:
            own = _integers({**settings, **changes}, 4, 8)
            schemes.append(own._replace(targets=(f"^(?:{pattern.removeprefix('+:')})",)))
    schemes.append(_integers(settings, 4, 8))
    return Quantisation(method, tuple(schemes), tuple(ignored), layout == "gptq")


def _fp8(method: str, settings: _Settings) -> Quantisation:
    _require("fmt", settings.get("fmt", "e4m3"), "e4m3")
    schemes = [Scheme("FP8", 0), Scheme("FP8", 0, 0)]
    if block := settings.get("weight_block_size"):
        height, span = (integer("weight_block_size", size, 1) for size in block)
        schemes = [Scheme("FP8", span, height)]
    elif method == "fp8" and "weight_block_size" not in settings:
        schemes.append(Scheme("FP8", 128, 128))  # transformers' default.
    return Quantisation(method, tuple(schemes), _left_out(settings))


def _mxfp4(method: str, settings: _Settings) -> Quantisation:
    return Quantisation(method, (Scheme("MXFP4", 32, targets=(r"\.experts\.",)),))


def _compressed_tensors(method: str, settings: _Settings) -> Quantisation:
    sparsity = (settings.get("sparsity_config") or {}).get("format")
    _require("sparsity_config's format", sparsity, "dense", None)
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        for one in group["apply"]:  # Any other would have to run beside the products.
            _require("a transform's location", one["location"], "weight_input", "weight_output")
    groups = [one for one in (settings.get("config_groups") or {}).values() if one["weights"]]
    # As in the library, a module's name counts before its class.
    groups.sort(key=lambda group: "Linear" in group["targets"])
    return Quantisation(method, tuple(map(_group, groups)), _patterns(settings.get("ignore") or ()))


def _group(group: _Settings) -> Scheme:
    own, activations = group["weights"], group.get("input_activations") or {}
    span, height = max(0, integer("group_size", own.get("group_size") or 0, -1)), 1
    strategy = (own.get("strategy") or ("group" if own.get("group_size") else "tensor")).lower()
    if strategy == "block":
        height, span = (integer("block_structure", size, 1) for size in own["block_structure"])
    elif strategy == "tensor":
        height = 0
    kind = f"{own.get('type', 'int')}{own.get('num_bits', 8)}".lower()
    _require("the weights' type", kind, "int4", "int8", "float8", "float4")
    zeros = not own.get("symmetric", True)
    if kind.startswith("int"):
        codes = f"U{kind[-1]}"
    elif zeros:
        raise ValueError("its floats are not symmetric")
    elif kind == "float8":
        codes = "FP8" if activations.get("type") == "float" else "FP8W"
    else:
        _require("group_size", span, 16, 32)
        codes = "NVFP4" if span == 16 else "MXFP4"
    return Scheme(codes, span, height, zeros, _patterns(group["targets"]))


def _patterns(targets: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        "" if one == "Linear" else f"^(?:{one[3:]})" if one[:3] == "re:" else f"^{re.escape(one)}$"
        for one in targets
    )


_METHODS: Mapping[str, Callable[[str, _Settings], Quantisation]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
