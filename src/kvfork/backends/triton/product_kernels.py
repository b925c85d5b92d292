"""Matrix products in Triton. Each output is one chain over the inputs, in order, in any tile.

With an activation (`kind`), the weight has `outputs` gates and then as many values. The sizes are
no constants, so that one compiled tile serves every matrix.
"""

import triton
import triton.language as tl

from kvfork.backends.torch.lora import RANK_TILE
from kvfork.backends.triton.elementwise import activated, read, write
from kvfork.backends.triton.interpreter import inline, product, running_sum, sum_of
from kvfork.backends.triton.lora_kernels import expanded

_RANK_TILE = tl.constexpr(RANK_TILE)


@inline
def _chain(
    x, live, weight, first_column, outputs, inputs, gated: tl.constexpr, row_tile: tl.constexpr,
    output_tile: tl.constexpr, input_tile: tl.constexpr,
):  # fmt: skip
    """`x` points at each row. The second result is the values', if it is `gated`."""
    at = tl.arange(0, input_tile)[None, :]
    # Beyond the outputs, the last is read again. Offsets of 32 bits take half the registers.
    offsets = (
        tl.minimum(tl.arange(0, output_tile), outputs - 1 - first_column)[:, None] * inputs + at
    )
    gates = weight + first_column.to(tl.int64) * inputs
    values = weight + (first_column + outputs).to(tl.int64) * inputs
    total = tl.full([row_tile, output_tile], 0.0, tl.float32)
    second = total
    for done in range(0, inputs, input_tile):
        left = at < inputs - done
        a = tl.load(x[:, None] + (done + at), live[:, None] & left, 0.0)
        total = product(a, tl.trans(tl.load(gates + done + offsets, left, 0.0)), total)
        if gated:
            second = product(a, tl.trans(tl.load(values + done + offsets, left, 0.0)), second)
    return total, second


@inline
def finish(
    out, live, total, second, bias, column, end, outputs, kind: tl.constexpr, alpha: tl.constexpr,
    limit: tl.constexpr,
):  # fmt: skip
    """`out` points at each row. Only the columns before `end` are written."""
    column = column[None, :]
    if bias is not None:
        total += read(bias + column, column < outputs)
        if kind is not None:
            second += read(bias + outputs + column, column < outputs)
    if kind is not None:
        total = activated(total, second, kind, alpha, limit)
    write(out[:, None] + column, total, live[:, None] & (column < end))


@inline
def listed_tile(sizes, count, program, padded: tl.constexpr, tile: tl.constexpr):
    """The size of a program's list, which is 0 if none is left, its expert, and its places."""
    every = tl.arange(0, padded)
    listed = tl.load(sizes + every, every < count, 0)
    tiles = (listed + tile - 1) // tile
    nth = program - (running_sum(tiles, 0) - tiles)
    its = (nth >= 0) & (nth < tiles)
    expert = sum_of(tl.where(its, every, 0), 0).to(tl.int64)
    places = sum_of(tl.where(its, nth, 0), 0) * tile + tl.arange(0, tile)
    return sum_of(tl.where(its, listed, 0), 0), expert, places


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots", "table"])
def multiply(
    out, x, weight, bias, shrunk, slots, table, width, rows, outputs, inputs, kind: tl.constexpr,
    alpha: tl.constexpr, limit: tl.constexpr, row_tile: tl.constexpr, output_tile: tl.constexpr,
    input_tile: tl.constexpr, described: tl.constexpr,
):  # fmt: skip
    """If `described`, `x` and `weight` are descriptors, for Hopper's copy engine.

    The grid is rows, outputs and more rows, so that programs which run together share both.
    """
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * row_tile
    first_column = tl.program_id(1) * output_tile
    row = (first_row + tl.arange(0, row_tile)).to(tl.int64)
    column = first_column + tl.arange(0, output_tile)
    if described:
        total = tl.full([row_tile, output_tile], 0.0, tl.float32)
        second = total
        for done in range(0, inputs, input_tile):
            a = x.load([first_row, done])
            total = product(a, tl.trans(weight.load([first_column, done])), total)
            if kind is not None:
                second = product(a, tl.trans(weight.load([outputs + first_column, done])), second)
    else:
        total, second = _chain(
            x + row * inputs, row < rows, weight, first_column, outputs, inputs, kind is not None,
            row_tile, output_tile, input_tile,
        )  # fmt: skip
    if shrunk is not None:
        total, second = expanded(
            total, second, shrunk, slots, table, width, row, row < rows, column, outputs,
            kind is not None, _RANK_TILE,
        )  # fmt: skip
    finish(
        out + row * outputs, row < rows, total, second, bias, column, outputs, outputs, kind, alpha,
        limit,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "count", "per_row"])
def by_expert(
    out, x, weight, bias, lists, sizes, rows, count, per_row, outputs, inputs, kind: tl.constexpr,
    alpha: tl.constexpr, limit: tl.constexpr, padded: tl.constexpr, row_tile: tl.constexpr,
    output_tile: tl.constexpr, input_tile: tl.constexpr,
):  # fmt: skip
    """For each choice in the experts' lists, its row of `out`. `x` has a row for `per_row` of them.

    Each list is cut into tiles. A program finds its own, or that none is left.
    """
    size, expert, at = listed_tile(sizes, count, tl.program_id(1), padded, row_tile)
    if size > 0:
        choice = tl.load(lists + expert * rows + at, at < size, 0)
        first_column = tl.program_id(0) * output_tile
        column = first_column + tl.arange(0, output_tile)
        before = expert * outputs * (1 if kind is None else 2)
        total, second = _chain(
            x + (choice // per_row).to(tl.int64) * inputs, at < size, weight + before * inputs,
            first_column, outputs, inputs, kind is not None, row_tile, output_tile, input_tile,
        )  # fmt: skip
        finish(
            out + choice.to(tl.int64) * outputs, at < size, total, second,
            None if bias is None else bias + before, column, outputs, outputs, kind, alpha, limit,
        )  # fmt: skip
