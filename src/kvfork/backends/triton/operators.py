"""A decoder's arithmetic as fused kernels, whose bits for a row do not depend on the other rows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.batch import Batch
from kvfork.backends.devices import upload
from kvfork.backends.torch.operators import Operators
from kvfork.backends.torch.parts import DeltaHeads, ExpertWeights, Taps, Update
from kvfork.backends.torch.segments import Segments
from kvfork.backends.torch.weights import Linear, Norm
from kvfork.backends.triton import (
    decoder_kernels,
    expert_kernels,
    head_kernels,
    products,
    recurrent,
)
from kvfork.backends.triton.launching import UNFUSED, lines_per_tile, options
from kvfork.backends.triton.products import Lists, Shape, Tile
from kvfork.models.spec import Activation

ROUTED_LOGITS = 8192  # That a program ranks at a time.


class TritonOperators(Operators):
    """What a product is to read comes in the weights' dtype. Padding's rows may hold anything."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.tiles: dict[Shape, dict[int, Tile]] = {}
        self._dtype = dtype

    def multiply(self, x: Tensor, linear: Linear) -> Tensor:
        tile = products.choose(self.tiles, linear, len(x))
        return products.multiply(x, linear, tile, self.adapted)

    def norms(
        self, x: Tensor, norms: Sequence[Norm], update: Update | None = None, *, exact: bool = False
    ) -> list[Tensor]:
        size, dtype = x.shape[-1], torch.float32 if exact else self._dtype
        outs, rows = tuple(x.new_empty(x.shape, dtype=dtype) for _ in norms), x.numel() // size
        gains, epsilons = tuple(zip(*map(gain_of, norms), strict=True)) or (None, None)
        padded, tile, warps = _tile_of_rows(size, rows)
        decoder_kernels.norm[(cdiv(rows, tile),)](
            outs or None, x, gains, epsilons, *_fields(update), update.scale if update else None,
            rows, len(norms), size, padded, tile, num_warps=warps, **UNFUSED,
        )  # fmt: skip
        return list(outs)

    def norm_jointly(
        self, qkv: Tensor, first_key: int, query_norm: Norm | None, key_norm: Norm | None
    ) -> None:
        padded, tile, warps = _tile_of_rows(first_key, len(qkv))  # There are no more keys.
        head_kernels.norm_jointly[(cdiv(len(qkv), tile),)](
            qkv, *gain_of(query_norm), *gain_of(key_norm), len(qkv), qkv.stride(0), first_key,
            len(key_norm.gain) if key_norm else 0, padded, tile, num_warps=warps, **UNFUSED,
        )  # fmt: skip

    def scale_heads(self, heads: Tensor, gates: Tensor) -> Tensor:
        tile = lines_per_tile(1, heads.numel())
        head_kernels.scale_heads[(cdiv(heads.numel(), tile),)](
            heads, gates, len(heads), gates.stride(0), *heads.shape[1:], tile, **UNFUSED
        )
        return heads

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = gate.new_empty(gate.shape, dtype=self._dtype)
        tile = lines_per_tile(1, out.numel())
        decoder_kernels.activate[(cdiv(out.numel(), tile),)](
            out, gate, up, len(out), gate.stride(0), up.stride(0), out.shape[1],
            *products.activation_of(activation), tile, **UNFUSED,
        )  # fmt: skip
        return out

    def experts(
        self, x: Tensor, logits: Tensor, own: ExpertWeights, dense: Update | None, positions: Tensor
    ) -> Tensor:
        (rows, size), count, chosen = x.shape, own.spec.count, own.spec.chosen
        choices, sizes, experts = (
            x.new_empty(shape, dtype=torch.int32)
            for shape in ((count, rows), count, (rows, chosen))
        )
        padded_count, sigmoid = next_power_of_2(count), own.spec.sigmoid
        scores = _scores(logits, own.bias, sigmoid.groups) if sigmoid else logits
        expert_kernels.route[(count,)](
            choices, sizes, experts, scores, positions, rows, count, chosen, padded_count,
            min(64, cdiv(ROUTED_LOGITS, padded_count)), **options(8),
        )  # fmt: skip
        if self.routes is not None:
            self.routes.append(experts)
        lists, results = Lists(choices, sizes, rows * chosen), x
        for linear in own.gate_up, own.down:
            # Some experts have more rows than the mean.
            tile = products.choose(self.tiles, linear, cdiv(4 * lists.total, 3 * count))
            results = products.by_expert(results, linear, lists, tile)
        out = x.new_empty(x.shape, dtype=torch.float32)
        padded, lines, warps = _tile_of_rows(size, rows)
        expert_kernels.add_up[(cdiv(rows, lines),)](
            out, results, experts, logits, own.scales, *gain_of(own.post_norm), *_fields(dense),
            positions, rows, count, chosen, own.spec.renormalise, sigmoid and sigmoid.scale,
            sigmoid and sigmoid.epsilon, size, padded_count, padded, lines, **options(warps),
        )  # fmt: skip
        return out

    def stack(self, batch: Batch, device: torch.device) -> list[Segments]:
        assert batch.segments is not None, "recurrent layers need segments"
        fields = upload(recurrent.fields_of(batch, len(batch.tokens)), device)
        return [recurrent.segments_in(fields, len(batch.segments))]

    def short_conv(
        self, projected: Tensor, taps: Taps, states: Tensor, stacks: list[Segments]
    ) -> Tensor:
        return recurrent.short_conv(projected, taps, states, *stacks)

    def delta_rule(
        self, projected: Tensor, heads: DeltaHeads, states: Tensor, stacks: list[Segments]
    ) -> Tensor:
        return recurrent.delta_rule(projected, heads, states, *stacks)


def gain_of(norm: Norm | None) -> tuple[Tensor | None, float]:
    """With its epsilon, as the kernels take a norm."""
    return (norm.gain, float(norm.epsilon)) if norm else (None, 0.0)


def _scores(logits: Tensor, bias: Tensor | None, groups: tuple[int, int] | None) -> Tensor:
    (rows, count), out = logits.shape, torch.empty_like(logits)
    padded, tile, warps = _tile_of_rows(count, rows)
    expert_kernels.score[(cdiv(rows, tile),)](
        out, logits, bias, rows, count, *groups or (None, None), padded, tile, **options(warps)
    )
    return out


def _fields(update: Update | None) -> tuple[object, ...]:
    return (
        (update.values, *gain_of(update.norm), update.gate) if update else (None, None, 0.0, None)
    )


def _tile_of_rows(size: int, rows: int) -> tuple[int, int, int]:
    """The width, rows and warps of a kernel that holds whole rows."""
    padded = next_power_of_2(size)
    return padded, lines_per_tile(padded, rows), min(16, max(4, padded // 256))
