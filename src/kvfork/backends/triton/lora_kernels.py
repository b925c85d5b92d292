"""The two products of a LoRA, for tiles whose rows may each have another.

A tile takes its adapters one after another, and for each, the other rows add exact zeros. So a
row's bits are those that it has alone. `table` is that of `LowRanks`.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.elementwise import write
from kvfork.backends.triton.interpreter import inline, max_of, product


@inline
def _matrix(entry, like):
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots", "table"])
def shrink(
    out, x, slots, table, rows, inputs, width, row_tile: tl.constexpr, rank_tile: tl.constexpr,
    input_tile: tl.constexpr,
):  # fmt: skip
    """A x. The grid is rows, ranks, and shares of the slots."""
    row = (tl.program_id(0) * row_tile + tl.arange(0, row_tile)).to(tl.int64)
    first, at = tl.program_id(1) * rank_tile, tl.arange(0, input_tile)[None, :]
    rank = first + tl.arange(0, rank_tile)
    left = tl.load(slots + row, row < rows, -1)
    left = tl.where(left % tl.num_programs(2) == tl.program_id(2), left, -1)
    slot = max_of(left, 0)
    while slot >= 0:
        its = (left == slot)[:, None]
        if first < tl.load(table + 3 * slot + 2):
            a = _matrix(table + 3 * slot, x) + rank[:, None] * inputs
            total = tl.full([row_tile, rank_tile], 0.0, tl.float32)
            for done in range(0, inputs, input_tile):
                inside = at < inputs - done
                some = tl.load(x + row[:, None] * inputs + (done + at), its & inside, 0.0)
                total = product(some, tl.trans(tl.load(a + (done + at), inside, 0.0)), total)
            write(out + row[:, None] * width + rank[None, :], total, its)
        left = tl.where(left == slot, -1, left)
        slot = max_of(left, 0)


@inline
def expanded(
    total, second, shrunk, slots, table, width, row, live, column, outputs, gated: tl.constexpr,
    rank_tile: tl.constexpr,
):  # fmt: skip
    """A product's sums, with B (A x) at the end of their chains."""
    left = tl.load(slots + row, live, -1)
    at, column = tl.arange(0, rank_tile)[None, :], tl.minimum(column, outputs - 1)[:, None]
    slot = max_of(left, 0)
    while slot >= 0:
        rank = tl.multiple_of(tl.load(table + 3 * slot + 2).to(tl.int32), rank_tile)
        b = _matrix(table + 3 * slot + 1, shrunk)
        for done in tl.range(0, rank, rank_tile, num_stages=1):
            some = tl.load(
                shrunk + row[:, None] * width + (done + at), (left == slot)[:, None], 0.0
            )
            total = product(some, tl.trans(tl.load(b + (column * rank + done + at))), total)
            if gated:
                values = tl.load(b + ((outputs + column) * rank + done + at))
                second = product(some, tl.trans(values), second)
        left = tl.where(left == slot, -1, left)
        slot = max_of(left, 0)
    return total, second
