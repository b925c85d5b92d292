"""The formats that a matrix can have, and their sizes: see docs/kernels.md."""

import math
from dataclasses import dataclass, replace

from kvfork.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    LinearSpec,
    ModelSpec,
    Weight,
    map_weights,
    weights_in,
)

QUANTIZATIONS = ("int8", "int4")
GROUP = 32  # A packed matrix's outputs and inputs are padded to a multiple of it.
SLICE = 256


@dataclass(frozen=True)
class Format:
    """What the native kernels keep of one output's weights, as in `csrc/formats/scales.h`."""

    group_bytes: int  # For each `GROUP` inputs.
    slice_bytes: int = 0  # Besides, for each `SLICE` inputs or part of one.
    # The values and the bytes of a block in a GGUF file. Without one, the matrix comes as floats.
    block: tuple[int, int] | None = None


FORMATS = {
    "float32": Format(128),
    "int8": Format(32, 8),
    "int5": Format(20, 16),
    "int4": Format(16, 16),
    "Q8_0": Format(34, 0, (32, 34)),
    "Q4_0": Format(18, 0, (32, 18)),
    "Q4_1": Format(20, 0, (32, 20)),
    "Q5_0": Format(22, 0, (32, 22)),
    "Q5_1": Format(24, 0, (32, 24)),
    "Q4_K": Format(16, 16, (256, 144)),
    "Q5_K": Format(20, 16, (256, 176)),
    "Q6_K": Format(24, 18, (256, 210)),
    "IQ4_NL": Format(18, 0, (32, 18)),
    "IQ4_XS": Format(16, 10, (256, 136)),
    "MXFP4": Format(16, 8, (32, 17)),
}


def packed_bytes(weight: Weight, itemsize: int) -> int:
    """On the native backend. `itemsize` is that of the model's dtype."""
    if weight.format is None:
        return math.prod(weight.shape) * itemsize
    *experts, outputs, inputs = weight.shape
    form = FORMATS[weight.format]
    row = -(-inputs // GROUP) * form.group_bytes + -(-inputs // SLICE) * form.slice_bytes
    return math.prod(experts) * -(-outputs // GROUP) * GROUP * row


def weight_bytes(spec: ModelSpec, itemsize: int) -> int:
    """Of all the weights."""
    return sum(packed_bytes(one, itemsize) for parts in spec.weights.values() for one in parts)


def block_formats(spec: ModelSpec) -> str:
    """The quantised formats that its weights are stored in, for a message."""
    names = {weight.format for weight in weights_in(spec)}
    return ", ".join(sorted(name for name in names if name and FORMATS[name].block))


def check_quantizable(spec: ModelSpec, quantization: str) -> None:
    if stored := block_formats(spec):
        raise ValueError(
            f"quantization={quantization!r} is for 16- or 32-bit weights, and these are already "
            f"{stored}: leave it out"
        )


def quantised(spec: ModelSpec, quantization: str) -> ModelSpec:
    """Gives a format to each large matrix. The native backend quantises it as it loads."""
    if quantization not in QUANTIZATIONS:
        raise ValueError(f"quantization must be {' or '.join(QUANTIZATIONS)}, not {quantization!r}")
    chosen = _exceptions(spec, quantization)

    def change(weight: Weight) -> Weight:
        return replace(weight, format=chosen.get(weight, quantization)) if weight.matrix else weight

    return map_weights(spec, change)


def _exceptions(spec: ModelSpec, quantization: str) -> dict[Weight, str | None]:
    """Small matrices that steer a layer stay as they are, and sensitive ones get more bits."""
    steering: list[LinearSpec | None] = []
    sensitive: list[LinearSpec | None] = [spec.embedding, spec.head]
    for layer in spec.layers:
        if isinstance(layer.mixer, AttentionSpec):
            sensitive.append(layer.mixer.value)
        elif isinstance(layer.mixer, DeltaRuleSpec):
            steering += [layer.mixer.beta, layer.mixer.decay]
        if layer.mlp:
            steering.append(layer.mlp.output_gate)
            sensitive.append(layer.mlp.down)
        if layer.experts:
            steering.append(layer.experts.router)
            sensitive.append(layer.experts.down)
    found: dict[Weight, str | None] = {one.weight: None for one in steering if one}
    if quantization == "int4":
        found |= {one.weight: "int5" for one in sensitive if one}
    return found
