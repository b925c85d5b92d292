"""Products with matrices that stay packed, dense or by expert.

The inputs are cut into stretches. Each is one chain, and their sums are added in order, whether
one program has them all or each has its own. The weights are the left operand, which tensor cores
take from registers, and which is the long side of their instructions however few the rows are.
So sums are [output, row] until they are finished.
"""

import triton
import triton.language as tl

from kvfork.backends.torch.lora import RANK_TILE
from kvfork.backends.triton.elementwise import read, write
from kvfork.backends.triton.interpreter import constant, inline, max_of, product, rounded
from kvfork.backends.triton.lora_kernels import expanded
from kvfork.backends.triton.packed_layouts import PROMOTED
from kvfork.backends.triton.product_kernels import finish, listed_tile
from kvfork.backends.triton.unpacking import unpacked, values_of
from kvfork.models.packing.quantisers import LARGEST_FP8

_RANK_TILE, _PROMOTED = tl.constexpr(RANK_TILE), tl.constexpr(PROMOTED)
_LARGEST_FP8 = tl.constexpr(LARGEST_FP8)


@inline
def _columns(starts, live, done, inputs: tl.constexpr, tile: tl.constexpr, whole: tl.constexpr):
    """Of the rows at `starts`. If `whole`, no tile goes past their end."""
    at = done + tl.arange(0, tile)[None, :]
    inside = live[:, None] if whole else live[:, None] & (at < inputs)
    return tl.load(starts[:, None] + at, inside, 0.0)


@inline
def _widened_sums(
    x, live, matrix, lines, first, end, layout: tl.constexpr, inputs: tl.constexpr,
    stretch: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    whole: tl.constexpr = inputs % tile == 0
    total = tl.full([lines.shape[0], x.shape[0]], 0.0, tl.float32)
    chain = total
    for step in range(first // tile, (end + tile - 1) // tile):
        done = step * tile
        if layout.codes is None:
            weights = _columns(matrix[0] + lines * inputs, lines >= 0, done, inputs, tile, whole)
        else:
            weights = rounded(unpacked(matrix, lines, done, layout, tile), x.dtype.element_ty)
        chain = product(weights, tl.trans(_columns(x, live, done, inputs, tile, whole)), chain)
        if stretch < inputs:  # noqa: SIM102, since only this condition is a constant.
            if (done + tile) % stretch == 0:  # One loop, so that loads run on across stretches.
                total += chain
                chain = tl.full(chain.shape, 0.0, tl.float32)
    return total + chain if stretch < inputs else chain


@inline
def _fp8_sums(
    x, live, matrix, lines, layout: tl.constexpr, inputs: tl.constexpr, tile: tl.constexpr
):  # fmt: skip
    whole: tl.constexpr = inputs % tile == 0
    codes = matrix[0].to(tl.pointer_type(tl.float8e4nv)) + lines * inputs
    zeros = tl.full([lines.shape[0], x.shape[0]], 0.0, tl.float32)
    total = zeros
    if layout.scales.span == 0:
        scales = values_of(matrix[4], lines, 0, constant(layout.scales), _PROMOTED)
    for first in range(0, inputs, tile):
        for nth in tl.static_range(tile // _PROMOTED):
            done = first + nth * _PROMOTED
            weights = _columns(codes, lines >= 0, done, inputs, _PROMOTED, whole)
            some = tl.trans(_columns(x, live, done, inputs, _PROMOTED, whole))
            if layout.scales.span != 0:
                inside = tl.minimum(done, (inputs - 1) // _PROMOTED * _PROMOTED)
                scales = values_of(matrix[4], lines, inside, constant(layout.scales), _PROMOTED)
            sums = product(weights, some, zeros)
            total = tl.fma(sums, tl.broadcast_to(scales, sums.shape), total)
    return total


@inline
def _lines(first, outputs, gated: tl.constexpr, tile: tl.constexpr):
    """A tile's rows of its matrix. Beyond the outputs, the last is read again.

    Eight gates and their eight values take turns, which puts both into the same thread.
    """
    at = tl.arange(0, tile)
    if gated:
        lines = tl.minimum(first + at // 16 * 8 + at % 8, outputs - 1) + at // 8 % 2 * outputs
    else:
        lines = tl.minimum(first + at, outputs - 1)
    return lines


@inline
def _halves(sums):
    """The gates and the values, each [row, output]."""
    outputs: tl.constexpr = sums.shape[0]
    rows: tl.constexpr = sums.shape[1]
    turns = tl.permute(tl.reshape(sums, [outputs // 16, 2, 8, rows]), [3, 0, 2, 1])
    return tl.split(tl.reshape(turns, [rows, outputs // 2, 2]))


@triton.jit(
    do_not_specialize=["rows", "count", "per_row"],
    do_not_specialize_on_alignment=["slots", "table"],
)
def multiply_packed(
    out, xs, x_scales, matrices, heights, bias, shrunk, slots, table, width, lists, sizes, rows,
    count, per_row, outputs, layouts: tl.constexpr, inputs: tl.constexpr, stretch: tl.constexpr,
    spread: tl.constexpr, kind: tl.constexpr, alpha: tl.constexpr, limit: tl.constexpr,
    padded: tl.constexpr, row_tile: tl.constexpr, output_tile: tl.constexpr,
    input_tile: tl.constexpr,
):  # fmt: skip
    """Each of the `matrices` has its own x, height and layout. With `kind`, there is only one.

    The grid is as `multiply`'s, or with `lists` as `by_expert`'s. If `spread`, each stretch has a
    program, and `out` is [row, stretch, output].
    """
    across: tl.constexpr = output_tile if kind is None else output_tile // 2
    halves: tl.constexpr = output_tile // across
    stretches: tl.constexpr = (inputs + stretch - 1) // stretch if spread else 1
    if lists is None:
        nth, expert = tl.program_id(1), tl.full([], 0, tl.int64)
        first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * row_tile
        row = first_row + tl.arange(0, row_tile)
        needed, live = first_row < rows, row < rows
    else:
        nth = tl.program_id(0)
        size, expert, at = listed_tile(sizes, count, tl.program_id(1), padded, row_tile)
        needed, live = size > 0, at < size
        row = tl.load(lists + expert * rows + at, live, 0)
    if needed:
        own, nth = nth % stretches, nth // stretches
        first = own * stretch
        end = tl.minimum(first + stretch, inputs) if spread else inputs
        sums = tl.full([output_tile, row_tile], 0.0, tl.float32)
        before, first_column, end_column = nth * 0, nth * 0, nth * 0
        for part in tl.static_range(len(layouts)):
            height = heights[part] // halves
            if (nth >= 0) & (nth * across < height):
                lines = _lines(nth * across, height, kind is not None, output_tile)
                lines = expert * heights[part] + lines
                source = row if lists is None or layouts[part].ordered else row // per_row
                x = xs[part] + source.to(tl.int64) * inputs
                if layouts[part].in_fp8:
                    sums = _fp8_sums(
                        x, live, matrices[part], lines, constant(layouts[part]), inputs,
                        max(input_tile, _PROMOTED.value),
                    )  # fmt: skip
                    sums *= tl.load(x_scales[part] + source, live, 0.0)[None, :]
                else:
                    sums = _widened_sums(
                        x, live, matrices[part], lines, first, end, constant(layouts[part]), inputs,
                        inputs if spread else stretch, input_tile,
                    )  # fmt: skip
                first_column, end_column = before + nth * across, before + height
            nth -= (height + across - 1) // across
            before += height
        if kind is None:
            total = tl.trans(sums)
            second = total
        else:
            total, second = _halves(sums)
        _conclude(
            out + own * outputs, stretches, total, second, bias, shrunk, slots, table, width,
            expert, row, live, first_column + tl.arange(0, across), end_column, outputs, kind,
            alpha, limit,
        )  # fmt: skip


@inline
def _conclude(
    out, stretches: tl.constexpr, total, second, bias, shrunk, slots, table, width, expert, row,
    live, column, end, outputs, kind: tl.constexpr, alpha: tl.constexpr, limit: tl.constexpr,
):  # fmt: skip
    row = row.to(tl.int64)
    if shrunk is not None:
        total, second = expanded(
            total, second, shrunk, slots, table, width, row, live, column, outputs,
            kind is not None, _RANK_TILE,
        )  # fmt: skip
    finish(
        out + row * stretches * outputs, live, total, second,
        None if bias is None else bias + expert * outputs * (1 if kind is None else 2),
        column, end, outputs, kind, alpha, limit,
    )  # fmt: skip


@inline
def _added(at, mask, stride, stretches: tl.constexpr):
    total = tl.load(at, mask, 0.0)
    for nth in tl.static_range(1, stretches):
        total += tl.load(at + nth * stride, mask, 0.0)
    return total


@triton.jit(do_not_specialize=["rows", "count"], do_not_specialize_on_alignment=["slots", "table"])
def add_stretches(
    out, sums, bias, shrunk, slots, table, width, lists, sizes, rows, count, outputs,
    stretches: tl.constexpr, kind: tl.constexpr, alpha: tl.constexpr, limit: tl.constexpr,
    padded: tl.constexpr, row_tile: tl.constexpr, output_tile: tl.constexpr,
):  # fmt: skip
    """Finishes a product whose programs could not. The grid is rows and outputs."""
    expert, row, live = _rows(lists, sizes, rows, count, padded, row_tile)
    column = tl.program_id(1) * output_tile + tl.arange(0, output_tile)
    stride = outputs * (1 if kind is None else 2)
    at = sums + (row.to(tl.int64) * stretches * stride)[:, None] + column[None, :]
    inside = live[:, None] & (column < outputs)[None, :]
    total = _added(at, inside, stride, stretches)
    second = total if kind is None else _added(at + outputs, inside, stride, stretches)
    _conclude(
        out, 1, total, second, bias, shrunk, slots, table, width, expert, row, live, column,
        outputs, outputs, kind, alpha, limit,
    )  # fmt: skip


@inline
def _rows(lists, sizes, rows, count, padded: tl.constexpr, tile: tl.constexpr):
    """This program's expert and rows, and which of them exist."""
    if lists is None:
        expert, row = tl.full([], 0, tl.int64), tl.program_id(0) * tile + tl.arange(0, tile)
        live = row < rows
    else:
        size, expert, at = listed_tile(sizes, count, tl.program_id(0), padded, tile)
        live = at < size
        row = tl.load(lists + expert * rows + at, live, 0)
    return expert, row, live


@triton.jit(do_not_specialize=["rows", "count", "per_row"])
def reorder(
    out, x, order, lists, sizes, rows, count, per_row, inputs, padded: tl.constexpr,
    row_tile: tl.constexpr, input_tile: tl.constexpr,
):  # fmt: skip
    """x[:, order]. With `lists`, a row for each choice, in its expert's order."""
    expert, row, live = _rows(lists, sizes, rows, count, padded, row_tile)
    at = (tl.program_id(1) * input_tile + tl.arange(0, input_tile))[None, :]
    source = tl.load(order + expert * inputs + at, at < inputs, 0.0).to(tl.int32)
    row, inside = row[:, None], live[:, None] & (at < inputs)
    found = tl.load(x + (row // per_row).to(tl.int64) * inputs + source, inside)
    tl.store(out + row.to(tl.int64) * inputs + at, found, inside)


@triton.jit(do_not_specialize=["rows"])
def to_fp8(out, scales, x, rows, inputs, row_tile: tl.constexpr, input_tile: tl.constexpr):
    """Each row, divided by a scale of its own."""
    row = (tl.program_id(0) * row_tile + tl.arange(0, row_tile)).to(tl.int64)
    start, at = row[:, None] * inputs, tl.arange(0, input_tile)[None, :]
    live = (row < rows)[:, None]
    largest = tl.full([row_tile, input_tile], 1e-30, tl.float32)
    for done in range(0, inputs, input_tile):
        some = read(x + start + done + at, live & (at < inputs - done))
        largest = tl.maximum(largest, tl.abs(some))
    scale = max_of(largest, 1) / _LARGEST_FP8
    tl.store(scales + row, scale, row < rows)
    factor = (1 / scale)[:, None]
    for done in range(0, inputs, input_tile):
        inside = live & (at < inputs - done)
        write(out + start + done + at, read(x + start + done + at, inside) * factor, inside)
