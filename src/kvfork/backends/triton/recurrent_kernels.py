"""Recurrent layers. A token's arithmetic is the same in a prompt as in decoding.

A state is read from one address and written to another, so a fork's first write is its copy. One
program takes a chunk through all of its segments: those of later segments, and of padding, have a
count of 0 and do nothing.
"""

import triton
import triton.language as tl

from kvfork.backends.triton.decoder_kernels import inverse_rms, normed
from kvfork.backends.triton.elementwise import read, sigmoid, write
from kvfork.backends.triton.interpreter import inline, sum_of

# They are rows of one array, so their alignment changes with the number of rows.
FIELDS = ["firsts", "lengths", "positions", "sources", "targets", "counts", "owners"]


@inline
def _input(x, factors, at, mask):
    value = read(x + at, mask)
    if factors is not None:
        value *= read(factors + at, mask)
    return value


@inline
def _resumes(inside, position):
    """Before position 0 a state is zero. The interpreter cannot broadcast a scalar mask."""
    return inside.to(tl.int64) * position > 0


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=FIELDS)
def convolve(
    out, x, factors, gates, weight, bias, states, firsts, lengths, positions, sources, targets,
    counts, owners, rows, x_stride, state_stride, channels: tl.constexpr, taps: tl.constexpr,
    key_heads: tl.constexpr, scale: tl.constexpr, epsilon: tl.constexpr, width: tl.constexpr,
    padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Some rows of `width` channels, all at once. It writes no state.

    A short convolution has `factors` and `gates`. For the delta rule `width` is a key's size, and
    the result goes through a SiLU, after which queries and keys get their length.
    """
    row = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    column = tl.arange(0, padded)[None, :]
    channel = tl.program_id(1) * width + column
    exists = (column < width) & (channel < channels)
    owner, inside = tl.load(owners + row, row < rows, 0), (row < rows) & exists
    done, resumes = row - tl.load(firsts + owner), tl.load(positions + owner) > 0
    state = states + tl.load(sources + owner) * state_stride + channel
    total = tl.full([tile, padded], 0.0, tl.float32)
    for tap in tl.static_range(taps):
        recent = done >= taps - 1 - tap
        new = _input(x, factors, (row - (taps - 1 - tap)) * x_stride + channel, inside & recent)
        old = tl.load(state + (done + tap) * channels, inside & resumes & ~recent, 0.0)
        total += tl.where(recent, new, old) * read(weight + channel * taps + tap, exists)
    if bias is not None:
        total += read(bias + channel, exists)
    if gates is not None:
        total *= read(gates + row * x_stride + channel, inside)
    else:
        total *= sigmoid(total)
        if tl.program_id(1) < 2 * key_heads:
            length = tl.where(tl.program_id(1) < key_heads, scale, 1.0)
            total *= inverse_rms(total, epsilon, 1) * length
    write(out + row * channels + channel, total, inside)


@triton.jit(do_not_specialize_on_alignment=FIELDS)
def keep_inputs(
    x, factors, states, firsts, lengths, positions, sources, targets, counts, owners, x_stride,
    state_stride, channels: tl.constexpr, kept: tl.constexpr, padded: tl.constexpr,
    tile: tl.constexpr,
):  # fmt: skip
    """A convolution's state after each segment: its last `kept` inputs."""
    channel = (tl.program_id(1) * tile + tl.arange(0, tile))[None, :]
    tap = tl.arange(0, padded)[:, None]
    inside = (tap < kept) & (channel < channels)
    for segment in range(tl.program_id(0), tl.program_id(0) + tl.load(counts + tl.program_id(0))):
        length = tl.load(lengths + segment)
        done = length - kept + tap
        at = (tl.load(firsts + segment) + done) * x_stride + channel
        new = _input(x, factors, at, inside & (done >= 0))
        source = states + tl.load(sources + segment) * state_stride + (tap + length) * channels
        old = tl.load(
            source + channel, _resumes(inside & (done < 0), tl.load(positions + segment)), 0.0
        )
        tl.debug_barrier()  # In place, this overwrites what other threads read.
        target = states + tl.load(targets + segment) * state_stride + tap * channels
        tl.store(target + channel, tl.where(done >= 0, new, old), inside)
        tl.debug_barrier()  # The next segment reads it.


@triton.jit(do_not_specialize_on_alignment=FIELDS)
def delta_rule(
    out, qkv, decay, beta, log_rate, decay_bias, states, firsts, lengths, positions, sources,
    targets, counts, owners, stride, state_stride, key_heads: tl.constexpr, heads: tl.constexpr,
    key_size: tl.constexpr, size: tl.constexpr, padded: tl.constexpr, tile: tl.constexpr,
    tiled: tl.constexpr,
):  # fmt: skip
    """A tile of the columns of one head's state, which do not depend on each other.

    It goes token by token. One warp holds the tile, so that no sum waits at a barrier.
    """
    tiles: tl.constexpr = (size + tile - 1) // tile
    chunk, head = tl.program_id(0) // (heads * tiles), tl.program_id(0) // tiles % heads
    count = tl.load(counts + chunk)
    if count > 0:
        key = tl.arange(0, padded)[:, None]
        column = (tl.program_id(0) % tiles * tile + tl.arange(0, tile))[None, :]
        keys: tl.constexpr = key_heads * key_size
        key_head = head % key_heads if tiled else head // (heads // key_heads)
        at, inside = (head * key_size + key) * size + column, (key < key_size) & (column < size)
        source = states + tl.load(sources + chunk) * state_stride
        state = tl.load(source + at, _resumes(inside, tl.load(positions + chunk)), 0.0)
        rate, bias = tl.exp(tl.load(log_rate + head)), tl.load(decay_bias + head)
        for segment in range(chunk, chunk + count):
            first = tl.load(firsts + segment)
            for done in tl.range(0, tl.load(lengths + segment), num_stages=3):
                row = first + done
                inputs = qkv + row * (2 * keys + heads * size)
                q = tl.load(inputs + key_head * key_size + key, key < key_size, 0.0)
                k = tl.load(inputs + keys + key_head * key_size + key, key < key_size, 0.0)
                v = tl.load(inputs + 2 * keys + head * size + column, column < size, 0.0)
                step = tl.load(decay + row * stride + head).to(tl.float32) + bias
                share = sigmoid(tl.load(beta + row * stride + head).to(tl.float32))
                state *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
                state += k * ((v - sum_of(k * state, 0)[None, :]) * share)
                result = sum_of(q * state, 0)[None, :]
                tl.store(out + (row * heads + head) * size + column, result, column < size)
            tl.store(states + tl.load(targets + segment) * state_stride + at, state, inside)


@triton.jit(do_not_specialize=["rows"])
def gate_heads(
    out, x, gates, gain, epsilon, rows, stride, heads: tl.constexpr, size: tl.constexpr,
    padded: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Each head's norm, times the SiLU of its gate."""
    index = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    column = tl.arange(0, padded)[None, :]
    inside = (index < rows * heads) & (column < size)
    own = normed(read(x + index * size + column, inside), gain, epsilon, column, size)
    gate = read(gates + index // heads * stride + index % heads * size + column, inside)
    write(out + index * size + column, own * gate * sigmoid(gate), inside)
