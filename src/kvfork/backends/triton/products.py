"""Launches matrix products, in a tile that suits their rows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from kvfork.backends.torch.lora import RANK_TILE, AdaptedRows, LowRanks
from kvfork.backends.torch.weights import Linear
from kvfork.backends.triton import lora_kernels, packed_products
from kvfork.backends.triton import product_kernels as kernels
from kvfork.backends.triton.interpreter import INTERPRETED
from kvfork.backends.triton.launching import options
from kvfork.backends.triton.packed_layouts import PROMOTED, Part, narrowed, parts_of
from kvfork.backends.triton.product_tiles import ROWS_TOGETHER, Lists, Tile, activation_of
from kvfork.models.spec import Activation

__all__ = ["Lists", "Shape", "Tile", "activation_of", "by_expert", "choose", "multiply"]

FEWEST_ROWS, MOST_ROWS, MOST_EXPERT_ROWS = 16, 2048, 256  # That have tiles of their own.
SHARES_OF_SLOTS = 1 if INTERPRETED else 8  # So many of a tile's adapters have A x side by side.


# What every other tile must equal to the bit, and the only one where no others were tried.
PLAIN, PLAIN_FLOAT32 = Tile(64, 64, 64, 4, 4), Tile(32, 64, 16, 4, 2)
PLAIN_PACKED, PLAIN_PACKED_FLOAT32 = Tile(32, 64, 128, 4, 3), Tile(16, 64, 16, 4, 2)


class Shape(NamedTuple):
    """All of a `Linear` that bears on the choice of its tiles."""

    size: tuple[int, ...]
    dtype: torch.dtype
    biased: bool
    activation: Activation | None
    logits: bool
    parts: tuple[Part, ...] = ()  # Empty if it is one matrix of floats.

    @classmethod
    def of(cls, linear: Linear) -> "Shape":
        weight, biased = linear.weight, linear.bias is not None
        parts = () if isinstance(weight, Tensor) else parts_of(weight)
        size = tuple(weight.shape)
        return cls(size, weight.dtype, biased, linear.activation, linear.logits, parts)

    @property
    def plain(self) -> Tile:
        if self.dtype == torch.float32:
            return PLAIN_PACKED_FLOAT32 if self.parts else PLAIN_FLOAT32
        return narrowed(PLAIN_PACKED, self.parts, self.size[-1]) if self.parts else PLAIN

    @property
    def row_counts(self) -> list[int]:
        """Each has a tile, for up to so many rows. Of experts, it is the rows that one has."""
        most = MOST_EXPERT_ROWS if len(self.size) > 2 else MOST_ROWS
        return [FEWEST_ROWS << n for n in range((most // FEWEST_ROWS).bit_length())]


def choose(tuned: Mapping[Shape, Mapping[int, Tile]], linear: Linear, rows: int) -> Tile:
    rows, (outputs, inputs) = max(FEWEST_ROWS, next_power_of_2(rows)), linear.weight.shape[-2:]
    if tiles := tuned.get(shape := Shape.of(linear)):
        return tiles[min(rows, max(tiles))]
    if INTERPRETED and shape.parts:
        outputs, few = min(max(32, next_power_of_2(outputs)), 1024), rows == FEWEST_ROWS
        return Tile(min(rows, 512), outputs, PROMOTED << few, 4, 1, spread=few)
    if INTERPRETED:  # Few programs. The inputs' tile varies as on a GPU, to show a wrong order.
        inputs = min(next_power_of_2(inputs), 64 if rows > FEWEST_ROWS else 256)
        return Tile(min(rows, 512), min(next_power_of_2(outputs), 1024), inputs, 4, 1)
    return shape.plain


def multiply(x: Tensor, linear: Linear, tile: Tile, adapted: AdaptedRows | None = None) -> Tensor:
    (rows, inputs), weight = x.shape, linear.weight
    out, outputs, across = _result(x, rows, linear, tile)
    x, groups = x.to(weight.dtype).contiguous(), cdiv(rows, tile.rows * ROWS_TOGETHER)
    lora = _shrunk(x, linear.lora, adapted)
    if not isinstance(weight, Tensor):
        packed_products.multiply(out, x, linear, tile, lora)
        return out
    if tile.described:
        x = TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs])
        weight = TensorDescriptor.from_tensor(weight, [across, tile.inputs])
    kernels.multiply[cdiv(rows, tile.rows * groups), cdiv(outputs, across), groups](
        out, x, weight, linear.bias, *lora, rows, outputs, inputs,
        *activation_of(linear.activation), tile.rows, across, tile.inputs, tile.described,
        **options(tile.warps, tile.stages),
    )  # fmt: skip
    return out


def by_expert(x: Tensor, linear: Linear, lists: Lists, tile: Tile) -> Tensor:
    """A row for each choice. `x` has one for each choice too, or for each of the batch's rows."""
    count, _, inputs = linear.weight.shape
    out, outputs, across = _result(x, lists.total, linear, tile)
    if not isinstance(linear.weight, Tensor):
        packed_products.multiply(out, x, linear, tile, lists=lists)
        return out
    kernels.by_expert[cdiv(outputs, across), lists.tiles(tile.rows)](
        out, x, linear.weight, linear.bias, lists.choices, lists.sizes, lists.choices.shape[1],
        count, lists.total // len(x), outputs, inputs, *activation_of(linear.activation),
        lists.padded, tile.rows, across, tile.inputs, **options(tile.warps, tile.stages),
    )  # fmt: skip
    return out


def _shrunk(x: Tensor, own: LowRanks | None, adapted: AdaptedRows | None) -> tuple[object, ...]:
    """What a product needs of its adapters: A x, each row's slot, their table, and A x's width."""
    if not (adapted and own and own.widest):
        return packed_products.NO_LORA
    (rows, inputs), wide = x.shape, x.dtype == torch.float32
    out = x.new_empty((rows, own.widest), dtype=torch.float32 if wide else torch.bfloat16)
    tile = min(next_power_of_2(rows), 512) if INTERPRETED else FEWEST_ROWS
    lora_kernels.shrink[cdiv(rows, tile), own.widest // RANK_TILE, SHARES_OF_SLOTS](
        out, x, adapted.slots, own.table, rows, inputs, own.widest, tile, RANK_TILE,
        64 if wide else 256, **options(4, 3),
    )  # fmt: skip
    return out, adapted.slots, own.table, own.widest


def _result(x: Tensor, rows: int, linear: Linear, tile: Tile) -> tuple[Tensor, int, int]:
    """Room for it, its columns, and those of one program."""
    weight, halves = linear.weight, 2 if linear.activation else 1
    outputs, dtype = weight.shape[-2] // halves, torch.float32 if linear.logits else weight.dtype
    return x.new_empty((rows, outputs), dtype=dtype), outputs, max(16, tile.outputs // halves)
