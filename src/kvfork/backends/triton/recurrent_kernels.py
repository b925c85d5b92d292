"""Decoding in recurrent layers. Each reads a state from one slot and writes it to another.

So a fork's first write is its copy. A segment is one row, or padding if its length is 0.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.interpreter import sum_of

# They are rows of one array, so their alignment changes with the number of segments.
FIELDS = ["firsts", "lengths", "positions", "sources", "targets"]


@triton.jit
def _masks(inside, length, position):
    """For writing a state and for reading one. The interpreter cannot broadcast a scalar mask."""
    ones = inside.to(tl.int64)
    live = ones * tl.load(length) > 0
    return live, live & (ones * tl.load(position) > 0)


@triton.jit(do_not_specialize=FIELDS)
def convolve(
    out, x, weight, bias, states, firsts, lengths, positions, sources, targets, x_stride,
    state_stride, channels: tl.constexpr, taps: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """A tile of one segment's channels."""
    segment, channel = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    row, inside = tl.load(firsts + segment), channel < channels
    live, resumes = _masks(inside, lengths + segment, positions + segment)
    source = states + tl.load(sources + segment) * state_stride + channel
    target = states + tl.load(targets + segment) * state_stride + channel
    total = tl.full([tile], 0.0, tl.float32)
    for tap in tl.static_range(taps):
        if tap < taps - 1:
            value = tl.load(source + tap * channels, resumes, 0.0)
        else:
            value = tl.load(x + row * x_stride + channel, live, 0.0).to(tl.float32)
        total += value * tl.load(weight + channel * taps + tap, inside, 0.0)
        if tap > 0:
            tl.debug_barrier()  # In place, this overwrites what the last round read.
            tl.store(target + (tap - 1) * channels, value, live)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0)
    tl.store(out + row * channels + channel, total, inside)


@triton.jit
def _silu_of(at, mask):
    x = tl.load(at, mask, 0.0)
    return x / (1 + tl.exp(-x))


@triton.jit(do_not_specialize=FIELDS)
def delta_rule(
    out, qkv, decay, beta, states, firsts, lengths, positions, sources, targets, state_stride,
    key_heads: tl.constexpr, heads: tl.constexpr, key_size: tl.constexpr, size: tl.constexpr,
    scale: tl.constexpr, epsilon: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
    tiled: tl.constexpr,
):  # fmt: skip
    """A tile of the columns of one head's state, which do not depend on each other."""
    segment, head = tl.program_id(0), tl.program_id(1)
    key, column = tl.arange(0, padded), tl.program_id(2) * tile + tl.arange(0, tile)
    row, keys = tl.load(firsts + segment), key_heads * key_size
    inputs = qkv + row * (2 * keys + heads * size)
    key_head = head % key_heads if tiled else head // (heads // key_heads)
    query = inputs + key_head * key_size + key
    q, k = _silu_of(query, key < key_size), _silu_of(query + keys, key < key_size)
    q = q * scale / tl.sqrt(sum_of(q * q, 0) + epsilon)
    k = k / tl.sqrt(sum_of(k * k, 0) + epsilon)
    v = _silu_of(inputs + 2 * keys + head * size + column, column < size)

    at = (head * key_size + key)[:, None] * size + column[None, :]
    inside = (key < key_size)[:, None] & (column < size)[None, :]
    live, resumes = _masks(inside, lengths + segment, positions + segment)
    state = tl.load(states + tl.load(sources + segment) * state_stride + at, resumes, 0.0)
    state *= tl.exp(tl.load(decay + row * heads + head))
    change = (v - sum_of(k[:, None] * state, 0)) * tl.load(beta + row * heads + head)
    state += k[:, None] * change[None, :]
    tl.store(states + tl.load(targets + segment) * state_stride + at, state, live)
    result = sum_of(q[:, None] * state, 0)
    tl.store(out + (row * heads + head) * size + column, result, column < size)
