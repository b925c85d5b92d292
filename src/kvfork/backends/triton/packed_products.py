"""Launches products with packed matrices: one kernel, and for some a small one before or after."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvfork.backends.torch.packed import Packed
from kvfork.backends.torch.weights import Linear
from kvfork.backends.triton import packed_kernels as kernels
from kvfork.backends.triton.interpreter import INTERPRETED
from kvfork.backends.triton.launching import Chip, lines_per_tile, options
from kvfork.backends.triton.packed_layouts import (
    FIELDS,
    layout_of,
    matrices_of,
    parts_of,
    runs_in_fp8,
    stretch_of,
)
from kvfork.backends.triton.product_tiles import ROWS_TOGETHER, Lists, Tile, activation_of

NO_LORA = None, None, None, 0
# Of the kernels that only move values. The interpreter pays by the program.
SMALL_ROWS, SMALL_COLUMNS = (64, 1024) if INTERPRETED else (16, 64)
MOST_ROUNDED = 8192  # Inputs of a row at a time.


def multiply(
    out: Tensor,
    x: Tensor,
    linear: Linear,
    tile: Tile,
    lora: tuple[object, ...] = NO_LORA,
    lists: Lists | None = None,
) -> None:
    """Into `out`, which has a row for each of `x`, or with `lists` for each choice."""
    weight, capability = linear.weight, Chip.of(x.device).capability
    matrices, parts, (rows, inputs) = matrices_of(weight), parts_of(weight), (len(out), x.shape[1])
    in_fp8 = [runs_in_fp8(part.format, inputs, weight.dtype, capability) for part in parts]
    layouts = tuple(
        layout_of(part, inputs, tile.inputs, own) for part, own in zip(parts, in_fp8, strict=True)
    )
    stretch = stretch_of(weight.shape, any(in_fp8))
    stretches = cdiv(inputs, stretch) if tile.spread else 1
    # A gate and its value that are in different matrices meet only afterwards.
    unfinished = stretches > 1 or bool(linear.activation and matrices[1:])
    ending = linear.bias, *lora
    activation = None if unfinished else linear.activation
    sums = (
        x.new_empty((rows, stretches, weight.shape[-2]), dtype=torch.float32) if unfinished else out
    )
    halves, heights = 2 if activation else 1, tuple(part.outputs for part in parts)
    across = stretches * sum(cdiv(one // halves, tile.outputs // halves) for one in heights)
    groups = cdiv(rows, tile.rows * ROWS_TOGETHER)
    grid = (
        (across, lists.tiles(tile.rows))
        if lists
        else (cdiv(rows, tile.rows * groups), across, groups)
    )
    *listed, padded = _listed(lists, rows)
    kernels.multiply_packed[grid](
        sums, *_operands(x, matrices, in_fp8, lists), tuple(map(_pointers, matrices)), heights,
        *((None, *NO_LORA) if unfinished else ending), *listed, rows // len(x), sums.shape[-1],
        layouts, inputs, stretch, stretches > 1, *activation_of(activation), padded, tile.rows,
        tile.outputs, tile.inputs, **options(tile.warps, tile.stages, tile.resident),
    )  # fmt: skip
    if unfinished:
        kernels.add_stretches[_small_grid(lists, *out.shape)](
            out, sums, *ending, *listed, out.shape[1], stretches,
            *activation_of(linear.activation), padded, SMALL_ROWS, SMALL_COLUMNS, **options(4),
        )  # fmt: skip


def _pointers(matrix: Tensor | Packed) -> tuple[Tensor | None, ...]:
    if isinstance(matrix, Tensor):
        return (matrix,)
    return (*map(matrix.fields.get, FIELDS), matrix.table)


def _listed(lists: Lists | None, rows: int) -> tuple[object, ...]:
    """The lists, their sizes, the rows that one has room for, the experts, and those padded."""
    if not lists:
        return None, None, rows, 0, 0
    return lists.choices, lists.sizes, lists.choices.shape[1], len(lists.sizes), lists.padded


def _small_grid(lists: Lists | None, rows: int, columns: int) -> tuple[int, int]:
    tiles = lists.tiles(SMALL_ROWS) if lists else cdiv(rows, SMALL_ROWS)
    return tiles, cdiv(columns, SMALL_COLUMNS)


def _operands(
    x: Tensor, matrices: tuple[Tensor | Packed, ...], in_fp8: list[bool], lists: Lists | None
) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
    """`x` as each matrix reads it, and the scales of those in FP8."""
    orders = [one.order if isinstance(one, Packed) else None for one in matrices]
    made: dict[tuple[int, bool], tuple[Tensor, Tensor | None]] = {}
    found = []
    for order, rounds in zip(orders, in_fp8, strict=True):
        if (key := (id(order), rounds)) not in made:
            own = x if order is None else _reordered(x, order, lists)
            made[key] = _in_fp8(own) if rounds else (own, None)
        found.append(made[key])
    return tuple(one for one, _ in found), tuple(scales for _, scales in found)


def _reordered(x: Tensor, order: Tensor, lists: Lists | None) -> Tensor:
    """Once, since a product would gather each value again for each tile of outputs."""
    rows, inputs = lists.total if lists else len(x), x.shape[1]
    out, (*listed, padded) = x.new_empty((rows, inputs)), _listed(lists, rows)
    kernels.reorder[_small_grid(lists, rows, inputs)](
        out, x, order, *listed, rows // len(x), inputs, padded, SMALL_ROWS, SMALL_COLUMNS,
        **options(4),
    )  # fmt: skip
    return out


def _in_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    (rows, inputs), out = x.shape, torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, dtype=torch.float32)
    width = min(MOST_ROUNDED, next_power_of_2(inputs))
    lines = lines_per_tile(width, rows)
    kernels.to_fp8[(cdiv(rows, lines),)](
        out, scales, x, rows, inputs, lines, width, **options(max(4, width // 512))
    )
    return out, scales
