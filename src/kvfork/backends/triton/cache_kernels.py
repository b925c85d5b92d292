"""The arithmetic of `torch/int8_cache.py` within a kernel, on a tile with a head in each line.

How far a block of bytes is aligned depends on the block size, and so may a tile's layout. So no
sum here has more than two terms, which give the same bits in either order.
"""

import triton.language as tl

from kvfork.backends.torch import int8_cache
from kvfork.backends.triton.interpreter import INTERPRETED, inline, max_of, rounded, sum_of

STEP = tl.constexpr(1 / int8_cache.LARGEST_CODE)
SMALLEST = tl.constexpr(int8_cache.SMALLEST)
ROOT_OF_HALF = tl.constexpr(0.5**0.5)
STAGES = tl.constexpr(9)  # For the widest head.
BITS_OF_INFINITY, BITS_OF_NAN = tl.constexpr(0x7F800000), tl.constexpr(0x7FC00000)
ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in the lowest bits.
VIA_FLOAT32 = tl.constexpr(INTERPRETED)  # The interpreter cannot turn an integer into bfloat16.


@inline
def _partners(heads, distance: tl.constexpr):
    """For each column, the value at `column ^ distance`: the sum of a pair's bits less its own."""
    pairs = tl.reshape(
        heads.to(tl.uint32, bitcast=True),
        [heads.shape[0], heads.shape[1] // (2 * distance), 2, distance],
    )
    others = sum_of(pairs, 2)[:, :, None, :] - pairs
    return tl.reshape(others, heads.shape).to(tl.float32, bitcast=True)


@inline
def sum_in_pairs(heads, padded: tl.constexpr):
    """Each line's sum, in all of its columns."""
    for stage in tl.static_range(STAGES):
        if 1 << stage < padded:
            heads += _partners(heads, 1 << stage)
    return heads


@inline
def spread(heads, signs, column, size: tl.constexpr):
    heads *= tl.load(signs + column, column < size, 0.0)
    for stage in tl.static_range(STAGES):
        if 2 << stage <= size:
            own = tl.where(column & (1 << stage) == 0, heads, -heads)
            mixed = (_partners(heads, 1 << stage) + own) * ROOT_OF_HALF
            heads = tl.where(column < size - size % (2 << stage), mixed, heads)
    return heads


@inline
def store(codes, scale, heads, live, inside):
    """`scale` points at bfloat16s. A float maximum would skip a NaN, so this compares bits."""
    largest = max_of(heads.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)[:, None]
    exact = tl.maximum(largest.to(tl.float32, bitcast=True), SMALLEST) * STEP
    bits = (exact.to(tl.int32, bitcast=True) + 0xFFFF) & -0x10000
    bits = tl.where(largest < BITS_OF_INFINITY, bits, BITS_OF_NAN)
    whole = heads * (1 / bits.to(tl.float32, bitcast=True)) + ROUNDER
    tl.store(codes, whole.to(tl.int32, bitcast=True).to(tl.int8), live & inside)
    tl.store(scale, (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), live)


@inline
def widened(codes, dtype: tl.constexpr):
    if VIA_FLOAT32:
        codes = codes.to(tl.float32)
    return rounded(codes, dtype)


@inline
def load_scales(at, aligned: tl.constexpr):
    """Of some keys and of their values. Only a load of four bytes or more is fetched ahead."""
    if aligned:
        both = tl.load(at.to(tl.pointer_type(tl.int32)))
        keys, values = both << 16, both & -0x10000
    else:
        halves = at.to(tl.pointer_type(tl.int16))
        keys, values = tl.load(halves).to(tl.int32) << 16, tl.load(halves + 1).to(tl.int32) << 16
    return keys.to(tl.float32, bitcast=True), values.to(tl.float32, bitcast=True)
