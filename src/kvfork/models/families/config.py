"""Reads the settings that mean the same in every family's config, and names its tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvfork.arguments.checks import integer, number
from kvfork.models.spec import Activation, LinearSpec, NormSpec, Weight

FULL, SLIDING = "full_attention", "sliding_attention"
MAX_LAYERS = 10_000
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation("gelu")),
}


class Config:
    """A config.json, over the defaults of its class in transformers."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str) -> None:
        self.values = {**defaults, **values}
        self.prefix = prefix  # Of the names of its tensors, but for the head's.
        self.hidden = self.size("hidden_size")
        self.layers = range(integer("num_hidden_layers", self["num_hidden_layers"], 1, MAX_LAYERS))
        self.norm_offset = 0.0
        self.require("is_causal", None, True)
        if self.get("per_layer_config") and "per_layer_config" not in defaults:
            raise ValueError("per_layer_config is not supported in this family")

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None) -> int:
        return integer(name, self.get(name, default), 1)

    def positive(self, name: str) -> float:
        return number(name, self[name], above=0)

    def require(self, name: str, *supported: object) -> None:
        if (value := self.get(name)) not in supported:
            choices = ", ".join(str(one) for one in supported if one is not None) or "none"
            raise ValueError(f"{name} {value!r} is not supported; kvfork runs {choices}")

    def activation(self, name: str = "hidden_act") -> Activation:
        self.require(name, *_ACTIVATIONS)
        return _ACTIVATIONS[self[name]]

    def layer_types(self, default: Sequence[str], *supported: str) -> list[str]:
        kinds = list(self.get("layer_types", default))
        if len(kinds) != len(self.layers):
            raise ValueError(f"layer_types has {len(kinds)} entries for {len(self.layers)} layers")
        for kind in kinds:
            if kind not in (supported or (FULL, SLIDING)):
                raise ValueError(f"layer_types {kind!r} is not supported in this family")
        return kinds

    def every(self, period: int, other: str = SLIDING) -> list[str]:
        """Layer types, of which the last in each `period` is full attention."""
        return [other if (index + 1) % period else FULL for index in self.layers]

    def window(self, kind: str = SLIDING) -> int | None:
        slides = kind == SLIDING and self.get("sliding_window") is not None
        return self.size("sliding_window") if slides else None

    def rope(self, theta: float = 10_000.0, **defaults: Any) -> dict[str, Any]:
        """`rope_parameters`, from wherever an older config has them."""
        rope = dict(self.get("rope_scaling") or self.get("rope_parameters") or {})
        for name, default in {"rope_theta": theta, "partial_rotary_factor": 1, **defaults}.items():
            rope.setdefault(name, self.get(name, default))
        if original := self.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = original
        return with_type(rope)

    def rope_of(self, kind: str, theta: float, scaling: Mapping[str, Any]) -> dict[str, Any]:
        """Where each kind of layer has its own. `theta` and `scaling` are an older config's."""
        every = self.get("rope_parameters", {})
        if every and not every.keys() & {FULL, SLIDING}:
            raise ValueError("rope_parameters must have an entry for each kind of layer")
        given = every.get(kind) or {"rope_type": "default"}
        return with_type({"rope_theta": theta, **given, **scaling})

    def vector(self, name: str, *shape: int) -> Weight:
        return Weight(self.prefix + name, shape)

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        part: range | tuple[range, ...] | None = None,
    ) -> LinearSpec:
        name = self.prefix + name
        weight = Weight(f"{name}.weight", (outputs, inputs), matrix=True, part=part)
        return LinearSpec(weight, Weight(f"{name}.bias", (outputs,), part=part) if bias else None)

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        size = size or self.hidden
        weight = self.vector(f"{name}.weight", size)
        return NormSpec(weight, size, self["rms_norm_eps"], self.norm_offset)


def with_type(rope: Mapping[str, Any]) -> dict[str, Any]:
    return {"rope_type": rope.get("type", "default"), **rope}
