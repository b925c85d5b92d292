"""What a decoder hands to its backend's operators: parts of a layer, with their weights."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvfork.backends.base import AttentionParams
from kvfork.backends.torch.weights import Linear, Norm
from kvfork.models.spec import AttentionSpec, DeltaRuleSpec, ExpertsSpec

Angles = tuple[Tensor, Tensor]  # Cosines and sines: [row, 1, pair].


class Update(NamedTuple):
    """The residual stream becomes (x + norm(values) * sigmoid(gate)) * scale.

    It waits for the next norm, so that one kernel can do both.
    """

    values: Tensor
    norm: Norm | None = None
    gate: Tensor | None = None  # [row, 1]
    scale: Tensor | None = None


@dataclass(frozen=True)
class Heads:
    spec: AttentionSpec
    layer: int  # Whose cache they read.
    norms: tuple[Norm | None, ...]  # Of queries, keys and values.
    sinks: Tensor | None

    @property
    def params(self) -> AttentionParams:
        return AttentionParams(self.spec.scale, self.spec.window, self.spec.softcap)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Views of the queries, gates, keys and values.

        `unflatten` would give a single row another stride, and so another compiled kernel.
        """
        spec, size, first = self.spec, self.spec.head_size, self.spec.query.outputs
        q, gates = qkv[:, :first].unfold(1, first // spec.heads, first // spec.heads), None
        if spec.gated:
            q, gates = q.chunk(2, 2)
        if not spec.key:
            return q, gates, None, None
        rest = qkv[:, first:].unfold(1, size, size)
        return q, gates, rest[:, : spec.kv_heads], rest[:, -spec.kv_heads :]


@dataclass(frozen=True)
class Taps:
    """A convolution."""

    weight: Tensor  # [channel, 1, tap]
    bias: Tensor | None

    def states(self, of_layer: Tensor) -> Tensor:
        """[address, earlier token, channel]: the last part of its layer's."""
        channels, _, taps = self.weight.shape
        return torch.unflatten(of_layer[:, -channels * (taps - 1) :], 1, (-1, channels))


@dataclass(frozen=True)
class DeltaHeads:
    spec: DeltaRuleSpec
    taps: Taps
    log_rate: Tensor
    decay_bias: Tensor
    norm: Norm

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Views of the convolution's input, the gates, beta and the decay."""
        spec = self.spec
        parts = spec.query_key_value, spec.gate, spec.beta, spec.decay
        return tuple(projected.split([one.outputs for one in parts], 1))

    def states(self, of_layer: Tensor) -> Tensor:
        """[address, head, key, value]"""
        spec = self.spec
        own = of_layer[:, : -spec.convolution.state_values]
        return torch.unflatten(own, 1, (spec.value_heads, spec.key_size, spec.value_size))


@dataclass(frozen=True)
class ExpertWeights:
    spec: ExpertsSpec
    gate_up: Linear
    down: Linear
    scales: Tensor | None
    post_norm: Norm | None
    bias: Tensor | None  # Of a `SigmoidRouting`.
