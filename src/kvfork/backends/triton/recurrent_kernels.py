"""Recurrent layers, token by token. A program takes a chunk through all of its segments.

It reads a state from one address and writes it to another, so a fork's first write is its copy.
Programs of a chunk's later segments, and of padding, have a count of 0 and do nothing.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.interpreter import sum_of

# They are rows of one array, so their alignment changes with the number of segments.
FIELDS = ["firsts", "lengths", "positions", "sources", "targets", "counts"]


@triton.jit
def _resumes(inside, position):
    """Before position 0 a state is zero. The interpreter cannot broadcast a scalar mask."""
    return inside.to(tl.int64) * position > 0


@triton.jit(do_not_specialize=FIELDS)
def convolve(
    out, x, weight, bias, states, firsts, lengths, positions, sources, targets, counts, x_stride,
    state_stride, channels: tl.constexpr, taps: tl.constexpr, padded: tl.constexpr,
    tile: tl.constexpr,
):  # fmt: skip
    """A tile of channels. The last inputs lie in a ring: that of position p in row p % taps."""
    segment, channel = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    count = tl.load(counts + segment)
    if count > 0:
        ring, position = tl.arange(0, padded)[:, None], tl.load(positions + segment)
        inside = (ring < taps) & (channel < channels)[None, :]
        tap = (ring + taps - 1 - position % taps) % taps  # That meets each row at this position.
        source = states + tl.load(sources + segment) * state_stride + channel[None, :]
        inputs = tl.load(
            source + tap * channels, _resumes(inside & (tap < taps - 1), position), 0.0
        )
        for nth in range(0, count):
            first = tl.load(firsts + segment + nth)
            for done in range(0, tl.load(lengths + segment + nth)):
                row = first + done
                new = tl.load(x + row * x_stride + channel, channel < channels, 0.0)
                inputs = tl.where(tap == taps - 1, new.to(tl.float32)[None, :], inputs)
                weights = tl.load(weight + channel[None, :] * taps + tap, inside, 0.0)
                total = sum_of(inputs * weights, 0)
                if bias is not None:
                    total += tl.load(bias + channel, channel < channels, 0.0)
                tl.store(out + row * channels + channel, total, channel < channels)
                tap = (tap + taps - 1) % taps
            tl.debug_barrier()  # In place, this overwrites what other threads read or wrote.
            target = states + tl.load(targets + segment + nth) * state_stride + channel[None, :]
            tl.store(target + tap * channels, inputs, inside & (tap < taps - 1))


@triton.jit
def _silu_of(at, mask):
    x = tl.load(at, mask, 0.0)
    return x / (1 + tl.exp(-x))


@triton.jit(do_not_specialize=FIELDS)
def delta_rule(
    out, qkv, decay, beta, states, firsts, lengths, positions, sources, targets, counts,
    state_stride, key_heads: tl.constexpr, heads: tl.constexpr, key_size: tl.constexpr,
    size: tl.constexpr, scale: tl.constexpr, epsilon: tl.constexpr, padded: tl.constexpr,
    tile: tl.constexpr, tiled: tl.constexpr,
):  # fmt: skip
    """A tile of the columns of one head's state, which do not depend on each other."""
    segment, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(counts + segment)
    if count > 0:
        key, column = tl.arange(0, padded), tl.program_id(2) * tile + tl.arange(0, tile)
        keys = key_heads * key_size
        key_head = head % key_heads if tiled else head // (heads // key_heads)
        at = (head * key_size + key)[:, None] * size + column[None, :]
        inside = (key < key_size)[:, None] & (column < size)[None, :]
        source = states + tl.load(sources + segment) * state_stride
        state = tl.load(source + at, _resumes(inside, tl.load(positions + segment)), 0.0)
        for nth in range(0, count):
            first = tl.load(firsts + segment + nth)
            for done in range(0, tl.load(lengths + segment + nth)):
                row = first + done
                inputs = qkv + row * (2 * keys + heads * size)
                query = inputs + key_head * key_size + key
                q, k = _silu_of(query, key < key_size), _silu_of(query + keys, key < key_size)
                q = q * scale / tl.sqrt(sum_of(q * q, 0) + epsilon)
                k = k / tl.sqrt(sum_of(k * k, 0) + epsilon)
                v = _silu_of(inputs + 2 * keys + head * size + column, column < size)
                state *= tl.exp(tl.load(decay + row * heads + head))
                change = (v - sum_of(k[:, None] * state, 0)) * tl.load(beta + row * heads + head)
                state += k[:, None] * change[None, :]
                result = sum_of(q[:, None] * state, 0)
                tl.store(out + (row * heads + head) * size + column, result, column < size)
            tl.store(states + tl.load(targets + segment + nth) * state_stride + at, state, inside)
