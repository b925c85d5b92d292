"""The product of rows sorted by expert, in Triton. Its launch does not depend on the routing."""

import triton
import triton.language as tl

from kvfork.backends.triton.interpreter import product, running_sum, sum_of


@triton.jit
def by_expert(
    out, x, weight, bias, ends, count: tl.constexpr, padded: tl.constexpr, outputs: tl.constexpr,
    inputs: tl.constexpr, row_tile: tl.constexpr, output_tile: tl.constexpr,
    input_tile: tl.constexpr,
):  # fmt: skip
    """Each expert's rows are cut into tiles. A program finds its own, or that none is left."""
    every = tl.arange(0, padded)
    stops = tl.load(ends + every, every < count, 0)
    starts = tl.load(ends + every - 1, (every > 0) & (every < count), 0)
    tiles = (stops - starts + row_tile - 1) // row_tile
    nth = tl.program_id(0) - (running_sum(tiles, 0) - tiles)
    its = (nth >= 0) & (nth < tiles)
    first = sum_of(tl.where(its, starts + nth * row_tile, 0), 0)
    stop = sum_of(tl.where(its, stops, 0), 0)
    expert = sum_of(tl.where(its, every, 0), 0).to(tl.int64)
    if first < stop:
        row = (first + tl.arange(0, row_tile)).to(tl.int64)[:, None]
        column = tl.program_id(1) * output_tile + tl.arange(0, output_tile)
        matrix = weight + (expert * outputs + column)[:, None] * inputs
        total = tl.full([row_tile, output_tile], 0.0, tl.float32)
        for done in range(0, inputs, input_tile):
            at = done + tl.arange(0, input_tile)[None, :]
            a = tl.load(x + row * inputs + at, (row < stop) & (at < inputs), 0.0)
            b = tl.load(matrix + at, (column < outputs)[:, None] & (at < inputs), 0.0)
            total = product(a, tl.trans(b), total)
        if bias is not None:
            added = tl.load(bias + expert * outputs + column, column < outputs, 0.0)
            total += added.to(tl.float32)[None, :]
        inside = (row < stop) & (column < outputs)[None, :]
        tl.store(out + row * outputs + column[None, :], total.to(out.dtype.element_ty), inside)
