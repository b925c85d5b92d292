"""A decoder's small operations in Triton: one launch each, in float32."""

import math

import triton
import triton.language as tl

from kvfork.backends.triton.interpreter import sum_of

GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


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
    x, cos, sin, q_norm, k_norm, epsilon, rows, stride, heads: tl.constexpr, q_heads: tl.constexpr,
    gated: tl.constexpr, size: tl.constexpr, half: tl.constexpr, padded: tl.constexpr,
    padded_rest: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Norm, unless the norms are None, and rotate in place. The keys' heads follow the queries'."""
    index = (tl.program_id(0) * tile + tl.arange(0, tile))[:, None]
    row, head, column = (index // heads).to(tl.int64), index % heads, tl.arange(0, padded)[None, :]
    first = row * stride + head * size
    if gated:  # A gate follows each query.
        first += tl.minimum(head, q_heads) * size
    at, mask = first + column, (row < rows) & (column < half)
    a = tl.load(x + at, mask, 0.0).to(tl.float32)
    b = tl.load(x + at + half, mask, 0.0).to(tl.float32)
    if q_norm is not None:
        squares = sum_of(a * a + b * b, 1)
        if size > 2 * half:  # The rest of the head is normed, and does not turn.
            beyond = 2 * half + tl.arange(0, padded_rest)[None, :]
            inside = (row < rows) & (beyond < size)
            rest = tl.load(x + first + beyond, inside, 0.0).to(tl.float32)
            squares += sum_of(rest * rest, 1)
        scale = 1 / tl.sqrt(squares / size + epsilon)[:, None]
        a *= scale * _either(head < q_heads, q_norm, k_norm, column, column < half)
        b *= scale * _either(head < q_heads, q_norm, k_norm, column + half, column < half)
        if size > 2 * half:
            rest *= scale * _either(head < q_heads, q_norm, k_norm, beyond, beyond < size)
            tl.store(x + first + beyond, rest.to(x.dtype.element_ty), inside)
    c = tl.load(cos + row * half + column, mask, 0.0)
    s = tl.load(sin + row * half + column, mask, 0.0)
    tl.store(x + at, (a * c - b * s).to(x.dtype.element_ty), mask)
    tl.store(x + at + half, (b * c + a * s).to(x.dtype.element_ty), mask)


@triton.jit
def _either(choice, first, second, at, mask):
    return tl.where(choice, tl.load(first + at, mask, 0.0), tl.load(second + at, mask, 0.0))


@triton.jit
def activate(
    out, gate_up, count, size: tl.constexpr, kind: tl.constexpr, alpha: tl.constexpr,
    limit: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Join the first half of each row with the second, as `Activation` says."""
    at = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    gate, inside = gate_up + at + at // size * size, at < count
    g = tl.load(gate, inside, 0.0).to(tl.float32)
    u = tl.load(gate + size, inside, 0.0).to(tl.float32)
    if kind == "silu":
        logit = g
    elif kind == "gelu":  # (1 + tanh(z)) / 2 is the sigmoid of 2z.
        logit = GELU_SLOPE * (g + 0.044715 * g * g * g)
    else:
        g, u = tl.minimum(g, limit), tl.maximum(tl.minimum(u, limit), -limit) + 1
        logit = alpha * g
    result = g / (1 + tl.exp(-logit)) * u
    tl.store(out + at, result.to(out.dtype.element_ty), inside)
