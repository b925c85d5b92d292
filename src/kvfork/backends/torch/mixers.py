"""The parts of a layer that carry a sequence's past: attention and the recurrent ones."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.base import AttentionParams
from kvfork.backends.torch.operators import Angles, split_heads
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
        self._spec = spec
        self._layer = layer if spec.reads is None else spec.reads
        self._params = AttentionParams(spec.scale, spec.window, spec.softcap)
        self._qkv = weights.linear(spec.query, spec.key, spec.value)
        self._output = weights.linear(spec.output)
        self._query_norm, self._key_norm, self._value_norm = (
            weights.norm(norm) if norm else None
            for norm in (spec.query_norm, spec.key_norm, spec.value_norm)
        )
        self._sinks = weights.vector(spec.sinks) if spec.sinks else None

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        spec, operators, qkv = self._spec, step.backend.operators, self._qkv(x)
        _, gate, k, v = split_heads(qkv, spec)
        if spec.key and not spec.value:
            v = k.clone()
        if self._value_norm:
            v = operators.norm(v, self._value_norm)
        angles = step.angles[spec.rotary] if spec.rotary else None
        q, k = operators.rotate(qkv, spec, (self._query_norm, self._key_norm), angles)
        if spec.query_growth:
            beta, period = spec.query_growth
            q = q * (1 + beta * (step.positions // period).float().log1p())[:, None, None]
        keys, values = (k, v) if spec.key else (None, None)
        out = step.backend.attend(self._layer, q, keys, values, self._params, self._sinks)
        return self._output((out * gate.float().sigmoid() if spec.gated else out).flatten(1))


class Convolution:
    """Its state is the last part of its layer's."""

    def __init__(self, spec: ConvolutionSpec, layer: int, weights: Weights) -> None:
        self._spec, self._layer = spec, layer
        self._weight = weights.vector(spec.weight)
        self._bias = weights.vector(spec.bias) if spec.bias else None

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        states = step.backend.states(self._layer)[:, -self._spec.state_values :]
        states = states.unflatten(1, (-1, self._spec.channels))
        out = x.new_zeros(x.shape, dtype=torch.float32)  # A graph's padding is in no segment.
        for segments in step.segments:
            step.backend.operators.convolve(out, x, self._weight, self._bias, states, segments)
        return out


class ShortConv:
    def __init__(self, spec: ShortConvSpec, layer: int, weights: Weights) -> None:
        self._projection = weights.linear(spec.projection)
        self._convolution = Convolution(spec.convolution, layer, weights)
        self._output = weights.linear(spec.output)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        b, c, u = self._projection(x).float().chunk(3, 1)
        return self._output(c * self._convolution(b * u, step))


class DeltaRule:
    def __init__(self, spec: DeltaRuleSpec, layer: int, weights: Weights) -> None:
        self._spec, self._layer = spec, layer
        projections = spec.query_key_value, spec.gate, spec.beta, spec.decay
        self._projection = weights.linear(*projections)
        self._widths = [one.outputs for one in projections]
        self._convolution = Convolution(spec.convolution, layer, weights)
        self._log_rate = weights.vector(spec.log_rate)
        self._decay_bias = weights.vector(spec.decay_bias)
        self._norm = weights.norm(spec.norm)
        self._output = weights.linear(spec.output)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        spec, operators = self._spec, step.backend.operators
        qkv, gate, beta, decay = self._projection(x).float().split(self._widths, 1)
        qkv, beta = self._convolution(qkv, step), beta.sigmoid()
        decay = -self._log_rate.exp() * functional.softplus(decay + self._decay_bias)
        states = step.backend.states(self._layer)[:, : -spec.convolution.state_values]
        states = states.unflatten(1, (spec.value_heads, spec.key_size, spec.value_size))
        out = qkv.new_zeros((len(x), spec.value_heads, spec.value_size))
        for segments in step.segments:
            operators.delta_rule(out, qkv, decay, beta, spec, states, segments)
        return self._output(operators.norm(out, self._norm).flatten(1) * functional.silu(gate))


def mixer_of(spec: MixerSpec, layer: int, weights: Weights) -> Attention | ShortConv | DeltaRule:
    match spec:
        case AttentionSpec():
            return Attention(spec, layer, weights)
        case ShortConvSpec():
            return ShortConv(spec, layer, weights)
        case DeltaRuleSpec():
            return DeltaRule(spec, layer, weights)
