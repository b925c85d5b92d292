"""A spec and a cache's layout as dictionaries, which `csrc/fields.h` reads by name."""

from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from kvfork.backends.layout import CacheShape, Layout, Region
from kvfork.backends.rotary import frequencies
from kvfork.models.cache import KeysValues, LayerCache
from kvfork.models.packing.fields import dtype_name
from kvfork.models.rotary import RotarySpec
from kvfork.models.spec import ConvolutionSpec, LinearSpec, MixerSpec, ModelSpec, Weight
from kvfork.scheduler.kinds import Kind


def spec_fields(part: object, numbers: Mapping[Weight, int]) -> Any:
    """Of any part of a spec. The kernels know each weight by its number."""
    if isinstance(part, Weight):
        return numbers[part]
    if isinstance(part, RotarySpec):
        return {"frequencies": frequencies(part).tolist(), "scale": part.scale}
    if isinstance(part, tuple):
        return [spec_fields(one, numbers) for one in part]
    if not is_dataclass(part):
        return part
    found = {one.name: spec_fields(getattr(part, one.name), numbers) for one in fields(part)}
    if isinstance(part, LinearSpec):
        order = spec_fields(part.weight.order, numbers)
        found |= {"outputs": part.outputs, "format": part.weight.format, "order": order}
    elif isinstance(part, ConvolutionSpec):
        found["taps"] = part.taps
    elif isinstance(part, MixerSpec):
        found["type"] = type(part).__name__
    elif isinstance(part, ModelSpec):
        del found["context"], found["unused"]  # No arithmetic depends on them.
        del found["classifier"]
        if not part.head:  # The kernels want one, and a tied head takes no memory.
            found |= {"head": found["embedding"], "tied": True}
        found["has_formats"] = any(weight.format for weight in numbers)
    return found


def layout_fields(shape: CacheShape, layout: Layout) -> dict[str, Any]:
    return {
        "dtype": dtype_name(shape.dtype),
        "quantised": shape.quantised,
        "block_size": shape.block_size,
        "size": layout.size,
        "regions": [asdict(layout.regions.get(kind, Region(0, 0, 0))) for kind in Kind],
        "layers": list(map(_layer_fields, shape.layers, layout.offsets)),
    }


def _layer_fields(layer: LayerCache, offset: int | None) -> dict[str, Any] | None:
    if layer is None:
        return None
    place = {"kind": layer.kind.name, "offset": offset}
    if isinstance(layer, KeysValues):
        return {**place, "kv_heads": layer.kv_heads, "head_size": layer.head_size}
    return {**place, "state_values": layer.values}
