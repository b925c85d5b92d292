"""A decoder's small operations in Triton: one launch each, in float32.

A sum across a tile follows the tile's layout. So nothing that Triton compiles these kernels for
may depend on the batch: a row meets the same compiled kernel in any step.
"""

import triton
import triton.language as tl

from kvfork.backends.triton import cache_kernels
from kvfork.backends.triton.elementwise import activated, read, sigmoid, write
from kvfork.backends.triton.interpreter import inline, sum_of


@inline
def inverse_rms(values, epsilon, size: tl.constexpr):
    """Of each line of a tile."""
    return 1 / tl.sqrt(sum_of(values * values, 1) / size + epsilon)[:, None]


@inline
def normed(values, gain, epsilon, column, size: tl.constexpr):
    return values * inverse_rms(values, epsilon, size) * read(gain + column, column < size)


@inline
def added(values, gain, epsilon, gates, row, column, inside, size: tl.constexpr):
    """What an `Update` adds to some rows."""
    if gain is not None:
        values = normed(values, gain, epsilon, column, size)
    if gates is not None:
        values *= sigmoid(read(gates + row + 0 * column, inside))
    return values


@triton.jit(do_not_specialize=["rows"])
def norm(
    outs, x, gains, epsilons, values, gain, epsilon, gates, scale, rows, count: tl.constexpr,
    size: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Update `x`, unless `values` is None, and store `count` RMS norms of it."""
    row = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    column = tl.arange(0, padded)[None, :]
    at, inside = row * size + column, (row < rows) & (column < size)
    own = read(x + at, inside)
    if values is not None:
        own += added(read(values + at, inside), gain, epsilon, gates, row, column, inside, size)
        if scale is not None:
            own *= tl.load(scale)
        tl.store(x + at, own, inside)
    for nth in tl.static_range(count):
        write(outs[nth] + at, normed(own, gains[nth], epsilons[nth], column, size), inside)


@inline
def _turned(
    first, gain, epsilon, cos, sin, row, live, size: tl.constexpr, half: tl.constexpr,
    padded: tl.constexpr, quantised: tl.constexpr,
):  # fmt: skip
    """Some heads, normed and rotated."""
    column = tl.arange(0, padded)[None, :]
    partner = tl.where(column < half, column + half, column - half)
    own, turns = read(first + column, live & (column < size)), live & (column < 2 * half)
    if cos is not None:
        other = read(first + partner, turns)
    if gain is not None:
        if quantised:
            scale = 1 / tl.sqrt(cache_kernels.sum_in_pairs(own * own, padded) / size + epsilon)
        else:
            scale = inverse_rms(own, epsilon, size)
        own = own * scale * read(gain + column, column < size)
        if cos is not None:
            other = other * scale * read(gain + partner, column < 2 * half)
    if cos is not None:
        pair = row * half + tl.where(column < half, column, partner)
        other *= tl.where(column < half, -1.0, 1.0) * tl.load(sin + pair, turns, 0.0)
        own = own * tl.load(cos + pair, turns, 1.0) + other
    return own


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def rotate(
    queries, keys, values, scales, signs, q, k, v, q_gain, k_gain, v_gain, q_epsilon, k_epsilon,
    v_epsilon, cos, sin, addresses, positions, rows, q_stride, k_stride, v_stride,
    q_spacing: tl.constexpr, growth: tl.constexpr, period: tl.constexpr, block_size: tl.constexpr,
    address_stride: tl.constexpr, heads: tl.constexpr, kv_heads: tl.constexpr, size: tl.constexpr,
    half: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Norm and rotate `q` into `queries`, and `k` and `v` into the cache, unless they are None.

    Rows of padding have a negative position. Only an int8 cache has `scales` and `signs`.
    """
    quantised: tl.constexpr = scales is not None
    program, column = tl.program_id(0), tl.arange(0, padded)[None, :]
    query_programs = (rows * heads + tile - 1) // tile
    if program < query_programs:
        index = (program * tile + tl.arange(0, tile))[:, None]
        row, live = (index // heads).to(tl.int64), index < rows * heads
        first = q + row * q_stride + index % heads * q_spacing
        own = _turned(first, q_gain, q_epsilon, cos, sin, row, live, size, half, padded, quantised)
        if growth is not None:
            periods = tl.maximum(tl.load(positions + row, live, 0), 0) // period
            own *= tl.log(periods.to(tl.float32) + 1) * growth + 1
        if quantised:
            own = cache_kernels.spread(own, signs, column, size)
        write(queries + index.to(tl.int64) * size + column, own, live & (column < size))
    elif k is not None:
        index = ((program - query_programs) * tile + tl.arange(0, tile))[:, None]
        row, head = (index // kv_heads).to(tl.int64), index % kv_heads * size
        position = tl.load(positions + row, row < rows, -1)
        live = position >= 0
        target = tl.load(addresses + row, live, 0).to(tl.int64) * address_stride
        if quantised:
            scale = scales + target // 2
            scale += (index % kv_heads * block_size + position % block_size) * 2
        target += position % block_size * (kv_heads * size) + head
        first = k + row * k_stride + head
        own = _turned(first, k_gain, k_epsilon, cos, sin, row, live, size, half, padded, quantised)
        if quantised:
            own = cache_kernels.spread(own, signs, column, size)
            cache_kernels.store(keys + target + column, scale, own, live, column < size)
        else:
            write(keys + target + column, own, live & (column < size))
        first = v + row * v_stride + head
        own = _turned(
            first, v_gain, v_epsilon, None, None, row, live, size, half, padded, quantised
        )
        if quantised:
            cache_kernels.store(values + target + column, scale + 1, own, live, column < size)
        else:
            write(values + target + column, own, live & (column < size))


@triton.jit(do_not_specialize=["rows"])
def activate(
    out, gate, up, rows, gate_stride, up_stride, size: tl.constexpr, kind: tl.constexpr,
    alpha: tl.constexpr, limit: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """For what no product does itself."""
    at = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    row, column = at // size, at % size
    g = read(gate + row * gate_stride + column, row < rows)
    u = read(up + row * up_stride + column, row < rows)
    write(out + at, activated(g, u, kind, alpha, limit), row < rows)
