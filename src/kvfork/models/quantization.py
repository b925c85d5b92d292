"""Which format each matrix gets under `quantization`."""

from dataclasses import replace

from kvfork.models.formats import packed_format, scaled_format
from kvfork.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    LinearSpec,
    ModelSpec,
    Weight,
    map_weights,
    weights_in,
)

QUANTIZATIONS = {"int8": "int8", "int4": "int4", "fp8": scaled_format("FP8", 0, "float32")}


def stored_formats(spec: ModelSpec) -> str:
    """The quantised formats that its weights have, for a message."""
    packed = (str(one.format) for one in weights_in(spec) if packed_format(one))
    short = {name.partition("-")[0] for name in packed}
    plain = {"U4": "INT4", "U8": "INT8", "FP8W": "FP8"}
    return ", ".join(sorted({plain.get(name, name) for name in short}))


def has_fp8_activations(spec: ModelSpec) -> bool:
    return any(form and form.fp8_activations for form in map(packed_format, weights_in(spec)))


def quantised(spec: ModelSpec, quantization: str) -> ModelSpec:
    """Gives a format to each large matrix. A backend quantises it as it loads."""
    if stored := stored_formats(spec):
        if (quantization, stored) == ("fp8", "FP8"):
            return spec
        raise ValueError(
            f"quantization={quantization!r} is for 16- or 32-bit weights, and these are already "
            f"{stored}: leave it out"
        )
    chosen: dict[Weight, str | None] = dict.fromkeys(steering(spec))
    if quantization == "int4":
        chosen |= dict.fromkeys(_sensitive(spec), "int5")
    elif quantization == "fp8":  # As small, and the logits are spared activations in FP8.
        chosen |= {one.weight: "int8" for one in (spec.embedding, spec.head) if one}

    def change(weight: Weight) -> Weight:
        form = chosen.get(weight, QUANTIZATIONS[quantization])
        return replace(weight, format=form) if weight.matrix else weight

    return map_weights(spec, change)


def as_floats(spec: ModelSpec) -> ModelSpec:
    return map_weights(spec, lambda weight: replace(weight, format=None, order=None))


def steering(spec: ModelSpec) -> list[Weight]:
    """Small matrices that steer a layer. They stay as they are."""
    found: list[LinearSpec | None] = []
    for layer in spec.layers:
        if isinstance(layer.mixer, DeltaRuleSpec):
            found += [layer.mixer.beta, layer.mixer.decay]
        elif isinstance(layer.mixer, AttentionSpec):
            found.append(layer.mixer.head_gate)
        found.append(layer.mlp.output_gate if layer.mlp else None)
        found.append(layer.experts.router if layer.experts else None)
    return [one.weight for one in found if one]


def _sensitive(spec: ModelSpec) -> list[Weight]:
    found: list[LinearSpec | None] = [spec.embedding, spec.head]
    for layer in spec.layers:
        if isinstance(layer.mixer, AttentionSpec):
            found.append(layer.mixer.value)
        found += [part.down for part in (layer.mlp, layer.experts) if part]
    return [one.weight for one in found if one]
