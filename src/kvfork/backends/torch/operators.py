"""The arithmetic between a decoder's products, which a backend may replace with kernels."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.batch import Batch
from kvfork.backends.torch import delta_rule
from kvfork.backends.torch.segments import Segments, stack_segments
from kvfork.backends.torch.weights import Linear, Norm
from kvfork.models.spec import Activation, AttentionSpec, DeltaRuleSpec

Angles = tuple[Tensor, Tensor]  # Cosines and sines: [row, 1, pair].
HEAD_EPSILON = 1e-6  # Under the root that scales the delta rule's queries and keys.


class Operators:
    """These compute in float32, whatever they are handed."""

    def norm(self, x: Tensor, norm: Norm, added: Tensor | None = None) -> Tensor:
        """For a product to read. `added` goes into `x` first, in place."""
        if added is not None:
            x += added
        return functional.rms_norm(x.float(), x.shape[-1:], norm.gain, norm.epsilon)

    def post_norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        """For the residual stream, where values may be too large for 16 bits."""
        return self.norm(x, norm) if norm else x

    def rotate(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        norms: tuple[Norm | None, Norm | None],
        angles: Angles | None,
    ) -> tuple[Tensor, Tensor]:
        """The queries and the keys, normed and rotated. It may overwrite them."""

        def rotate(x: Tensor, norm: Norm | None) -> Tensor:
            x = self.norm(x, norm) if norm else x
            if not angles:
                return x
            (cos, sin), pairs = angles, angles[0].shape[2]
            a, b, rest = x.split([pairs, pairs, spec.head_size - 2 * pairs], 2)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2)

        q, _, k, _ = split_heads(qkv, spec)
        return rotate(q, norms[0]), rotate(k, norms[1])

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.float().chunk(2, 1)
        match activation.kind:
            case "silu":
                return functional.silu(gate) * up
            case "gelu":
                return functional.gelu(gate, approximate="tanh") * up
            case "clamped":
                limit = activation.limit
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
                return gate * (gate * activation.alpha).sigmoid() * (up + 1)

    def by_expert(self, x: Tensor, linear: Linear, experts: Tensor, ends: Tensor) -> Tensor:
        """Each row times its expert's matrix. `experts` ascend, and each one's rows have an end."""
        weight = linear.weight
        if _has_grouped_product(weight):
            out = functional.grouped_mm(x.to(weight.dtype), weight.mT, offs=ends)
            return out if linear.bias is None else out + linear.bias[experts]
        spans = enumerate(pairwise([0, *ends.tolist()]))  # This waits for the device.
        return torch.cat([linear.of_expert(one)(x[a:b]) for one, (a, b) in spans if a < b])

    def stack(self, batch: Batch, device: torch.device) -> list[Segments]:
        """The batch's segments, as `convolve` and `delta_rule` take them one after another."""
        return stack_segments(batch, device)

    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        segments: Segments,
    ) -> None:
        """Fill the segments' rows of `out`. `states` are [address, earlier token, channel]."""
        inputs = torch.cat([segments.read(states), segments.gather(x).float()], 1)
        taps = weight.shape[2]
        result = inputs[:, taps - 1 :] * weight[:, 0, -1]
        for tap in range(taps - 1):
            result.addcmul_(inputs[:, tap : tap + segments.longest], weight[:, 0, tap])
        segments.scatter(result if bias is None else result + bias, out)
        last = segments.lengths[:, None] + torch.arange(taps - 1, device=x.device)
        states[segments.targets] = inputs.take_along_dim(last[..., None], 1)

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
        """Fill the segments' rows of `out`, from the convolution's result before its SiLU."""
        qkv, keys = functional.silu(segments.gather(qkv)), 2 * spec.key_heads * spec.key_size
        qk = qkv[..., :keys].unflatten(2, (-1, spec.key_size))
        qk = qk * (qk.square().sum(3, keepdim=True) + HEAD_EPSILON).rsqrt()
        group = spec.value_heads // spec.key_heads
        q, k = (
            x.repeat(1, 1, group, 1) if spec.tiled else x.repeat_interleave(group, 2)
            for x in qk.chunk(2, 2)
        )
        v = qkv[..., keys:].unflatten(2, (-1, spec.value_size))
        inputs = q * spec.key_size**-0.5, k, v, segments.gather(decay), segments.gather(beta)
        state = segments.read(states)
        result = delta_rule.advance(state, *(x.transpose(1, 2) for x in inputs))
        segments.scatter(result.transpose(1, 2), out)
        states[segments.targets] = state


def split_heads(qkv: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of the queries, gates, keys and values. What a layer lacks is empty."""
    size, first = spec.head_size, spec.query.outputs
    q, rest = qkv[:, :first].unflatten(1, (spec.heads, -1)), qkv[:, first:].unflatten(1, (-1, size))
    return q[..., :size], q[..., size:], rest[:, : spec.kv_heads], rest[:, spec.kv_heads :]


def _has_grouped_product(weight: Tensor) -> bool:
    """PyTorch has one from 2.10 on, for bfloat16 whose rows are a multiple of 16 bytes."""
    if weight.is_cpu or weight.dtype != torch.bfloat16 or not hasattr(functional, "grouped_mm"):
        return False
    recent = not weight.is_cuda or torch.cuda.get_device_capability(weight.device) >= (8, 0)
    return recent and not any(size % 8 for size in weight.shape[1:])
