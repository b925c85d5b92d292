"""A decoder's small operations as fused kernels, since each launch costs time."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.torch.operators import HEAD_EPSILON, Angles, Operators, split_heads
from kvfork.backends.torch.segments import Segments, describe, segments_of
from kvfork.backends.torch.weights import Linear, Norm
from kvfork.backends.triton import decoder_kernels as kernels
from kvfork.backends.triton import expert_kernel, recurrent_kernels
from kvfork.backends.triton.interpreter import HEAD_TILE, OPTIONS
from kvfork.models.spec import Activation, AttentionSpec, DeltaRuleSpec

ACTIVATED_TILE = 1024
CHANNEL_TILE = 512
STATE_TILE = 4096  # Values of a head's state that one program holds in its registers.
FEW_EXPERT_ROWS, MANY_EXPERT_ROWS, EXPERT_OUTPUTS = 16, 64, 64
EXPERT_INPUT_BYTES = 128


class TritonOperators(Operators):
    """What a product is to read comes in the weights' dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def norm(self, x: Tensor, norm: Norm, added: Tensor | None = None) -> Tensor:
        return _norm(x, norm, added, self._dtype)

    def post_norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return _norm(x, norm, None, torch.float32) if norm else x

    def rotate(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        norms: tuple[Norm | None, Norm | None],
        angles: Angles | None,
    ) -> tuple[Tensor, Tensor]:
        q, _, k, _ = split_heads(qkv, spec)
        both = norms if spec.key else (norms[0], norms[0])
        epsilon, other = (float(norm.epsilon) if norm else None for norm in both)
        if not angles or epsilon != other:
            return super().rotate(qkv, spec, norms, angles)
        rows, heads, half = len(qkv), spec.heads + k.shape[1], angles[0].shape[2]
        rest = spec.head_size - 2 * half
        kernels.rotate[(cdiv(rows * heads, HEAD_TILE),)](
            qkv, *angles, *(norm.gain if norm else None for norm in both), epsilon or 0.0, rows,
            qkv.stride(0), heads, spec.heads, spec.gated, spec.head_size, half,
            next_power_of_2(half), next_power_of_2(max(1, rest)), HEAD_TILE, **OPTIONS,
        )  # fmt: skip
        return q, k

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, size = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty((rows, size), dtype=self._dtype)
        kernels.activate[(cdiv(rows * size, ACTIVATED_TILE),)](
            out, gate_up, rows * size, size, activation.kind, float(activation.alpha),
            float(activation.limit), ACTIVATED_TILE, **OPTIONS,
        )  # fmt: skip
        return out

    def by_expert(self, x: Tensor, linear: Linear, experts: Tensor, ends: Tensor) -> Tensor:
        rows, (count, outputs, inputs) = len(x), linear.weight.shape
        out = x.new_empty((rows, outputs))
        tile = FEW_EXPERT_ROWS if rows <= FEW_EXPERT_ROWS * count else MANY_EXPERT_ROWS
        tiles = rows // tile + min(rows, count)  # Enough for any routing, which only the GPU knows.
        expert_kernel.by_expert[tiles, cdiv(outputs, EXPERT_OUTPUTS)](
            out, x, linear.weight, linear.bias, ends, count, next_power_of_2(count), outputs,
            inputs, tile, EXPERT_OUTPUTS, EXPERT_INPUT_BYTES // x.itemsize, **OPTIONS,
        )  # fmt: skip
        return out

    def stack(self, batch: Batch, device: torch.device) -> list[Segments]:
        return [segments_of(upload(describe(batch), device), len(batch.tokens))]

    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        segments: Segments,
    ) -> None:
        channels, _, taps = weight.shape
        recurrent_kernels.convolve[len(segments.firsts), cdiv(channels, CHANNEL_TILE)](
            out, x, weight, bias, states, *_fields(segments), x.stride(0), states.stride(0),
            channels, taps, next_power_of_2(taps), CHANNEL_TILE, **OPTIONS,
        )  # fmt: skip

    def delta_rule(
        self,
        out: Tensor,
        qkv: Tensor,
        decay: Tensor,
        beta: Tensor,
        spec: DeltaRuleSpec,
        states: Tensor,
        segments: Segments,
    ) -> None:
        padded = next_power_of_2(spec.key_size)
        tile = min(next_power_of_2(spec.value_size), cdiv(STATE_TILE, padded))
        grid = len(segments.firsts), spec.value_heads, cdiv(spec.value_size, tile)
        recurrent_kernels.delta_rule[grid](
            out, qkv, decay.contiguous(), beta.contiguous(), states, *_fields(segments),
            states.stride(0), spec.key_heads, spec.value_heads, spec.key_size, spec.value_size,
            spec.key_size**-0.5, HEAD_EPSILON, padded, tile, spec.tiled, **OPTIONS,
        )  # fmt: skip


def _norm(x: Tensor, norm: Norm, added: Tensor | None, dtype: torch.dtype) -> Tensor:
    size, out = x.shape[-1], x.new_empty(x.shape, dtype=dtype)
    padded = next_power_of_2(size)
    kernels.norm[(x.numel() // size,)](
        out, x.contiguous(), added, norm.gain, float(norm.epsilon), size, padded,
        num_warps=min(16, cdiv(padded, 256)), **OPTIONS,
    )  # fmt: skip
    return out


def _fields(segments: Segments) -> tuple[Tensor, ...]:
    return tuple(getattr(segments, name) for name in recurrent_kernels.FIELDS)
