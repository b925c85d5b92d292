"""The parts of a layer that carry a sequence's past: attention and the recurrent ones."""

from dataclasses import dataclass

from torch import Tensor

from kvfork.backends.torch.parts import Angles, DeltaHeads, Heads, Taps
from kvfork.backends.torch.segments import Segments
from kvfork.backends.torch.tensor_cache import TensorCache
from kvfork.backends.torch.weights import Weights
from kvfork.models.rotary import RotarySpec
from kvfork.models.spec import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    MixerSpec,
    ShortConvSpec,
)


@dataclass(frozen=True)
class Pass:
    """What all the mixers of one forward pass use."""

    backend: TensorCache
    positions: Tensor
    angles: dict[RotarySpec, Angles]
    segments: list[Segments]


class Attention:
    def __init__(self, spec: AttentionSpec, layer: int, weights: Weights) -> None:
        self._qkv = weights.linear(spec.query, spec.key, spec.value, spec.head_gate)
        self._joint_norms = (
            weights.optional_norm(spec.joint_query_norm),
            weights.optional_norm(spec.joint_key_norm),
        )
        self._output = weights.linear(spec.output)
        self._heads = Heads(
            spec,
            layer if spec.reads is None else spec.reads,
            tuple(map(weights.optional_norm, (spec.query_norm, spec.key_norm, spec.value_norm))),
            weights.vector(spec.sinks) if spec.sinks else None,
        )

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        operators, spec = step.backend.operators, self._heads.spec
        qkv, gates = operators.multiply(x, self._qkv), None
        if spec.head_gate:
            qkv, gates = qkv[:, : -spec.heads], qkv[:, -spec.heads :]
        if any(self._joint_norms):
            operators.norm_jointly(qkv, spec.query.outputs, *self._joint_norms)
        angles = step.angles[spec.rotary] if spec.rotary else None
        out = step.backend.rotate_and_attend(self._heads, qkv, angles, step.positions)
        out = out if gates is None else operators.scale_heads(out, gates)
        return operators.multiply(out.flatten(1), self._output)


class ShortConv:
    def __init__(self, spec: ShortConvSpec, layer: int, weights: Weights) -> None:
        self._layer = layer
        self._projection = weights.linear(spec.projection)
        self._taps = _taps(spec.convolution, weights)
        self._output = weights.linear(spec.output)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        operators, states = step.backend.operators, step.backend.states(self._layer)
        projected = operators.multiply(x, self._projection)
        out = operators.short_conv(projected, self._taps, states, step.segments)
        return operators.multiply(out, self._output)


class DeltaRule:
    def __init__(self, spec: DeltaRuleSpec, layer: int, weights: Weights) -> None:
        self._layer = layer
        self._projection = weights.linear(spec.query_key_value, spec.gate, spec.beta, spec.decay)
        self._heads = DeltaHeads(
            spec,
            _taps(spec.convolution, weights),
            weights.vector(spec.log_rate),
            weights.vector(spec.decay_bias),
            weights.norm(spec.norm),
        )
        self._output = weights.linear(spec.output)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        operators, states = step.backend.operators, step.backend.states(self._layer)
        projected = operators.multiply(x, self._projection)
        out = operators.delta_rule(projected, self._heads, states, step.segments)
        return operators.multiply(out, self._output)


def _taps(spec: ConvolutionSpec, weights: Weights) -> Taps:
    return Taps(weights.vector(spec.weight), weights.vector(spec.bias) if spec.bias else None)


def mixer_of(spec: MixerSpec, layer: int, weights: Weights) -> Attention | ShortConv | DeltaRule:
    match spec:
        case AttentionSpec():
            return Attention(spec, layer, weights)
        case ShortConvSpec():
            return ShortConv(spec, layer, weights)
        case DeltaRuleSpec():
            return DeltaRule(spec, layer, weights)
