"""What only some families do to their heads, before attention or after it. Both work in place."""

import triton
import triton.language as tl

from kvfork.backends.triton.decoder_kernels import normed
from kvfork.backends.triton.elementwise import read, sigmoid, write
from kvfork.backends.triton.interpreter import inline


@inline
def _norm_within(first, live, gain, epsilon, size: tl.constexpr, padded: tl.constexpr):
    column = tl.arange(0, padded)[None, :]
    at, inside = first + column, live & (column < size)
    write(at, normed(read(at, inside), gain, epsilon, column, size), inside)


@triton.jit(do_not_specialize=["rows"])
def norm_jointly(
    qkv, q_gain, q_epsilon, k_gain, k_epsilon, rows, stride, queries: tl.constexpr,
    keys: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """The RMS norm of all of a row's queries, and that of the keys which follow them."""
    row = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    if q_gain is not None:
        _norm_within(qkv + row * stride, row < rows, q_gain, q_epsilon, queries, padded)
    if k_gain is not None:
        _norm_within(qkv + row * stride + queries, row < rows, k_gain, k_epsilon, keys, padded)


@triton.jit(do_not_specialize=["rows"])
def scale_heads(
    results, gates, rows, gate_stride, heads: tl.constexpr, size: tl.constexpr, tile: tl.constexpr
):
    """Each head's result, times the sigmoid of its one gate."""
    at = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    row, head = at // (heads * size), at // size % heads
    gate = sigmoid(read(gates + row * gate_stride + head, row < rows))
    write(results + at, read(results + at, row < rows) * gate, row < rows)
