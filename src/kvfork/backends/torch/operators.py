"""A decoder's arithmetic in PyTorch operators, all of which a backend may replace with kernels."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.backends.batch import Batch
from kvfork.backends.torch import recurrent
from kvfork.backends.torch.lora import AdaptedRows
from kvfork.backends.torch.parts import DeltaHeads, ExpertWeights, Taps, Update
from kvfork.backends.torch.routing import route
from kvfork.backends.torch.segments import Segments, stack_segments
from kvfork.backends.torch.weights import Linear, Norm
from kvfork.models.spec import Activation


class Operators:
    """All but the products compute in float32, whatever they are handed."""

    # The decoder sets these for a forward pass.
    adapted: AdaptedRows | None = None
    routes: list[Tensor] | None = None  # If it is a list, `experts` adds its choices: [row, rank].

    def multiply(self, x: Tensor, linear: Linear) -> Tensor:
        out = linear(x)
        if self.adapted and linear.lora:
            out = self.adapted.add(out, x, linear.lora)
        return self._activated(out, linear)

    def norms(
        self, x: Tensor, norms: Sequence[Norm], update: Update | None = None, *, exact: bool = False
    ) -> list[Tensor]:
        """Each norm of `x`, once that is updated in place.

        Unless `exact`, they are for products to read, and may have the weights' dtype.
        """
        if update:
            x += self._added(update)
            if update.scale is not None:
                x *= update.scale
        return [norm(x) for norm in norms]

    def norm_jointly(
        self, qkv: Tensor, first_key: int, query_norm: Norm | None, key_norm: Norm | None
    ) -> None:
        """All of a row's queries as one vector, and all of its keys, in place."""
        for first, norm in (0, query_norm), (first_key, key_norm):
            if norm:
                values = qkv[:, first : first + len(norm.gain)]
                values.copy_(norm(values))

    def scale_heads(self, heads: Tensor, gates: Tensor) -> Tensor:
        """[row, head, size] times the sigmoid of [row, head]. It may overwrite `heads`."""
        return heads * gates.float().sigmoid()[..., None]

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate.float(), up.float()
        match activation.kind:
            case "silu":
                return functional.silu(gate) * up
            case "gelu":
                return functional.gelu(gate, approximate="tanh") * up
            case "clamped":
                limit = activation.limit
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
                return gate * (gate * activation.alpha).sigmoid() * (up + 1)

    def experts(
        self, x: Tensor, logits: Tensor, own: ExpertWeights, dense: Update | None, positions: Tensor
    ) -> Tensor:
        """Their weighted sum, with what `dense` adds. A row of padding has a negative position."""
        spec, (chosen, shares) = own.spec, route(logits.float(), own)
        if self.routes is not None:
            self.routes.append(chosen)
        # Sorted, an expert's rows are one product, which reads its weights once.
        experts, order = chosen.flatten().sort(stable=True)
        every = torch.arange(spec.count, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        inner = _by_expert(x[order // spec.chosen], own.gate_up, experts, ends)
        inner = self._activated(inner, own.gate_up)
        results = _by_expert(inner, own.down, experts, ends)
        unsorted = torch.empty_like(results)
        unsorted[order] = results
        out = (unsorted.unflatten(0, shares.shape) * shares[..., None]).sum(1)
        out = self._added(Update(out, own.post_norm))
        return out + self._added(dense) if dense else out

    def stack(self, batch: Batch, device: torch.device) -> list[Segments]:
        """The batch's segments, as the recurrent layers take them one after another."""
        return stack_segments(batch, device)

    def short_conv(
        self, projected: Tensor, taps: Taps, states: Tensor, stacks: list[Segments]
    ) -> Tensor:
        """All of `ShortConvSpec` between its projections."""
        b, c, u = projected.float().chunk(3, 1)
        return c * recurrent.convolve(b * u, taps, states, stacks)

    def delta_rule(
        self, projected: Tensor, heads: DeltaHeads, states: Tensor, stacks: list[Segments]
    ) -> Tensor:
        """All of `DeltaRuleSpec` between its projections."""
        return recurrent.delta_rule(projected.float(), heads, states, stacks)

    def _activated(self, out: Tensor, linear: Linear) -> Tensor:
        if not linear.activation:
            return out
        gate, up = out.chunk(2, 1)
        return self.activate(gate, up, linear.activation)

    def _added(self, update: Update) -> Tensor:
        values = update.norm(update.values) if update.norm else update.values
        return values if update.gate is None else values * update.gate.float().sigmoid()


def _by_expert(x: Tensor, linear: Linear, experts: Tensor, ends: Tensor) -> Tensor:
    """Each row times its expert's matrix. `experts` ascend, and each one's rows have an end."""
    weight = linear.weight
    if isinstance(weight, Tensor) and _has_grouped_product(weight):
        out = functional.grouped_mm(x.to(weight.dtype), weight.mT, offs=ends)
        return out if linear.bias is None else out + linear.bias[experts]
    spans = enumerate(pairwise([0, *ends.tolist()]))  # This waits for the device.
    return torch.cat([linear.of_expert(one)(x[a:b]) for one, (a, b) in spans if a < b])


def _has_grouped_product(weight: Tensor) -> bool:
    """PyTorch has one from 2.10 on, for bfloat16 whose rows are a multiple of 16 bytes."""
    if weight.is_cpu or weight.dtype != torch.bfloat16 or not hasattr(functional, "grouped_mm"):
        return False
    recent = not weight.is_cuda or torch.cuda.get_device_capability(weight.device) >= (8, 0)
    return recent and not any(size % 8 for size in weight.shape[1:])
