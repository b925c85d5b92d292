"""A decoder's small operations in Triton: one launch each, in float32."""

import triton
import triton.language as tl

from kvfork.backends.triton.interpreter import sum_of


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
    x, cos, sin, q_norm, k_norm, epsilon, rows, stride, heads: tl.constexpr,
    q_heads: tl.constexpr, half: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Norm, unless the norms are None, and rotate in place. The keys' heads follow the queries'."""
    index = (tl.program_id(0) * tile + tl.arange(0, tile))[:, None]
    row, head, column = (index // heads).to(tl.int64), index % heads, tl.arange(0, padded)[None, :]
    at, mask = row * stride + head * (2 * half) + column, (row < rows) & (column < half)
    a = tl.load(x + at, mask, 0.0).to(tl.float32)
    b = tl.load(x + at + half, mask, 0.0).to(tl.float32)
    if q_norm is not None:
        scale = 1 / tl.sqrt(sum_of(a * a + b * b, 1) / (2 * half) + epsilon)[:, None]
        a *= scale * _either(head < q_heads, q_norm, k_norm, column, column < half)
        b *= scale * _either(head < q_heads, q_norm, k_norm, column + half, column < half)
    c = tl.load(cos + row * half + column, mask, 0.0)
    s = tl.load(sin + row * half + column, mask, 0.0)
    tl.store(x + at, (a * c - b * s).to(x.dtype.element_ty), mask)
    tl.store(x + at + half, (b * c + a * s).to(x.dtype.element_ty), mask)


@triton.jit
def _either(choice, first, second, at, mask):
    return tl.where(choice, tl.load(first + at, mask, 0.0), tl.load(second + at, mask, 0.0))


@triton.jit
def activate(out, gate_up, count, size: tl.constexpr, tile: tl.constexpr):
    """SiLU of the first half of each row, times the second."""
    at = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    gate, inside = gate_up + at + at // size * size, at < count
    g = tl.load(gate, inside, 0.0).to(tl.float32)
    result = g / (1 + tl.exp(-g)) * tl.load(gate + size, inside, 0.0).to(tl.float32)
    tl.store(out + at, result.to(out.dtype.element_ty), inside)
