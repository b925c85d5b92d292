"""A decoder's small operations in Triton: one launch each, in float32, on contiguous tensors."""

import triton
import triton.language as tl

from kvfork.runtime.gpu.interpreter import sum_of


@triton.jit
def norm(out, x, added, weight, epsilon, size: tl.constexpr, padded: tl.constexpr):
    """RMS norm of one row. `added`, unless it is None, goes into `x` first."""
    column = tl.arange(0, padded)
    at, inside = tl.program_id(0).to(tl.int64) * size + column, column < size
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if added is not None:
        row += tl.load(added + at, inside, 0.0).to(tl.float32)
        tl.store(x + at, row, inside)
    row = row / tl.sqrt(sum_of(row * row, 0) / size + epsilon)
    row *= tl.load(weight + column, inside, 0.0)
    tl.store(out + at, row.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def rotate(
    out, x, cos, sin, rows,
    heads: tl.constexpr, half: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    index = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    row, column = index // heads, tl.arange(0, padded)[None, :]
    at, mask = index * (2 * half) + column, (row < rows) & (column < half)
    a = tl.load(x + at, mask, 0.0).to(tl.float32)
    b = tl.load(x + at + half, mask, 0.0).to(tl.float32)
    c = tl.load(cos + row * half + column, mask, 0.0)
    s = tl.load(sin + row * half + column, mask, 0.0)
    tl.store(out + at, (a * c - b * s).to(out.dtype.element_ty), mask)
    tl.store(out + at + half, (b * c + a * s).to(out.dtype.element_ty), mask)


@triton.jit
def activate(out, gate, up, count, tile: tl.constexpr):
    """SiLU of `gate`, times `up`."""
    at = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    inside = at < count
    g = tl.load(gate + at, inside, 0.0).to(tl.float32)
    result = g / (1 + tl.exp(-g)) * tl.load(up + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, result.to(out.dtype.element_ty), inside)
