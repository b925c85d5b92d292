"""From a `Format`'s fields to a tile of weights, [output, input], in registers.

`rows` are the tile's rows of the matrix, and `done` is its first input. A `field` is a `Numbers`.
A GPU converts integers to floats slowly, so their bits are put where a float has them instead.
Past a row's end, weights are finite.
"""

import triton.language as tl

from kvfork.backends.triton.interpreter import constant, inline


@inline
def _as_loaded(numbers, at):
    """The same, from a load that reads nothing.

    Triton widens weights in the registers that the tensor cores read only if they are made of
    loads and constants alone. Otherwise they go through shared memory, at thrice the work.
    """
    # The addresses vary with the numbers, since Triton takes equal addresses for equal results.
    words = at.to(tl.pointer_type(tl.int32)) + numbers
    return tl.load(words, words.to(tl.int64) == 0, numbers)


@inline
def _bits(at, rows, done, field: tl.constexpr, tile: tl.constexpr):
    """Each number in the lowest bits of an int32, under bits of its neighbours."""
    words, start = at.to(tl.pointer_type(tl.int32)), rows[:, None] * field.stride
    if field.bits == 8 and field.span == 1 and field.in_words:
        nth = done + tl.arange(0, tile)[None, :]  # Bytes are kept free of bank conflicts.
        if field.stride % tile == 0:
            found = tl.load(at + start + nth).to(tl.int32)
        else:
            found = tl.load(at + start + nth, nth < field.stride, 0).to(tl.int32)
    elif field.in_words:
        across: tl.constexpr = field.count * field.bits // 32
        nth = done // tile * across + tl.arange(0, across)[None, :]
        own = words + rows[:, None] * (field.stride // 4) + nth
        if field.stride // 4 % across == 0:
            found = tl.load(own)
        else:
            found = tl.load(own, nth < field.stride // 4, 0)
        if field.bits < 32:
            shifts = _as_loaded(tl.arange(0, 32 // field.bits)[None, None, :] * field.bits, words)
            found = tl.reshape(found[:, :, None] >> shifts, [rows.shape[0], field.count])
    else:  # Each number's whole word, since nothing smaller is copied ahead of its use.
        bit = tl.arange(0, field.count)[None, :]
        if field.span != 0:
            nth = (done + bit * (tile // field.count)) // field.span
            bit = tl.minimum(nth, field.last) * field.bits
        if field.stride % 4 != 0:
            bit = bit + (start & 3).to(tl.int32) * 8
        found = tl.load(words + (start >> 2) + (bit >> 5))
        if field.bits < 32:
            found >>= _as_loaded(bit & 31, words)
    return found


@inline
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@inline
def _raised(at, bits, width: tl.constexpr, place: tl.constexpr, unit: tl.constexpr):
    """2^`unit` times the sum of 2^(23 - `place`) and the number that starts at that bit."""
    # An instruction has room for one constant. If it knew both, the assembler would add another.
    exponent = _as_loaded(tl.full([1, 1], 150 + unit - place << 23, tl.int32), at)
    return _float(bits & ((1 << width) - 1 << place) | exponent)


@inline
def _of_pair(at, low, high, nth: tl.constexpr, layout: tl.constexpr):
    """The first or the second code of each pair."""
    width: tl.constexpr = layout.codes.bits // 2
    excess: tl.constexpr = 2.0 ** (23 - nth * width) + layout.zero
    found = _raised(at, low, width, nth * width, 0)
    if layout.high is None:
        found -= excess
    else:  # The sum of the constants is exact, since `zero` has no low bits.
        more: tl.constexpr = layout.high.bits // 2
        found += _raised(at, high, more, nth * more, width) - (
            2.0 ** (23 + width - nth * more) + excess
        )
    return found


@inline
def values_of(at, rows, done, field: tl.constexpr, tile: tl.constexpr):
    """What a field's numbers stand for, in float32."""
    bits = _bits(at, rows, done, field, tile)
    if field.kind == "float32":
        found = _float(bits)
    elif field.kind == "bfloat16":
        found = _float(bits << 16)
    elif field.kind == "float16":
        found = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif field.kind == "power":  # 2^-127 is subnormal.
        found = _float(tl.maximum((bits & 255) << 23, 1 << 22))
    elif field.kind == "fp8":  # The sign stays on top, and the rest joins a float32's exponent.
        found = _float(bits << 24 >> 4 & -0x78100000) * 2.0**120
    elif field.kind == "fp4":
        found = _float(bits << 28 >> 6 & -0x7E400000) * 2.0**126
    elif field.kind == "int8":
        found = _signed(bits)
    else:
        found = _raised(at, bits, field.bits, 0, 0) - 2.0**23
        if field.kind == "odd":
            found = found * 2 + 1
    return found


@inline
def _signed(bits):
    return _float(bits & 255 ^ 0x4B000080) - (2.0**23 + 128)


@inline
def _repeated(values, count: tl.constexpr):
    if values.shape[1] != count:
        times: tl.constexpr = count // values.shape[1]
        wide = tl.broadcast_to(values[:, :, None], [values.shape[0], values.shape[1], times])
        values = tl.reshape(wide, [values.shape[0], count])
    return values


@inline
def _nested(
    outer, inner, rows, done, field: tl.constexpr, own: tl.constexpr, tile: tl.constexpr
):  # fmt: skip
    found = values_of(outer, rows, done, field, tile)
    if own is not None:
        found = _repeated(found, own.count)
        if own.kind == "uint":  # The same product, in one instruction fewer.
            raised = _raised(inner, _bits(inner, rows, done, own, tile), own.bits, 0, 0)
            found = tl.fma(raised, found, found * -(2.0**23))
        else:
            found *= values_of(inner, rows, done, own, tile)
    return found


@inline
def _level(codes, levels: tl.constexpr):
    """An entry of a table of 16 bytes, which is in the kernel's instructions."""
    odd = codes & 4 != 0
    low = tl.where(odd, _word(levels, 1), _word(levels, 0))
    high = tl.where(odd, _word(levels, 3), _word(levels, 2))
    return _signed(tl.where(codes & 8 != 0, high, low) >> ((codes & 3) << 3))


@inline
def _word(levels: tl.constexpr, nth: tl.constexpr):
    return tl.full([1, 1], ((levels >> 32 * nth) + 2**31) % 2**32 - 2**31, tl.int32)


@inline
def _codes(codes, high, signs, grid, rows, done, layout: tl.constexpr, tile: tl.constexpr):
    """What the codes stand for, less the format's `zero`."""
    if layout.codes.kind == "pair":
        low = _bits(codes, rows, done, constant(layout.codes), tile)
        upper = low if layout.high is None else _bits(high, rows, done, constant(layout.high), tile)
        found = tl.join(
            _of_pair(codes, low, upper, 0, layout), _of_pair(codes, low, upper, 1, layout)
        )
        found = tl.reshape(found, [rows.shape[0], tile])
    elif layout.codes.kind == "uint":
        found = _raised(codes, _bits(codes, rows, done, constant(layout.codes), tile), 8, 0, 0)
        found -= 2.0**23 + layout.zero
    elif layout.codes.kind == "IQ4_NL":
        found = _level(_bits(codes, rows, done, constant(layout.codes), tile), layout.levels)
    elif layout.signs is not None:
        entry = _bits(codes, rows, done, constant(layout.codes), tile) & 255
        if layout.high is not None:
            upper = _bits(high, rows, done, constant(layout.high), tile)
            entry |= (upper & (1 << layout.high.bits) - 1) << 8
        within = tl.arange(0, layout.codes.span)[None, None, :]
        found = tl.load(grid + entry[:, :, None] * layout.codes.span + within)
        found = tl.reshape(found, [rows.shape[0], tile]).to(tl.int32, bitcast=True)
        found = _float(found ^ _bits(signs, rows, done, constant(layout.signs), tile) << 31)
    else:
        found = values_of(codes, rows, done, constant(layout.codes), tile)
    return found


@inline
def unpacked(matrix, rows, done, layout: tl.constexpr, tile: tl.constexpr):
    """In float32. `matrix` has a pointer or None for each of `FIELDS`, and then the grid."""
    found = _codes(matrix[0], matrix[1], matrix[2], matrix[8], rows, done, layout, tile)
    steps = _nested(
        matrix[4], matrix[5], rows, done, constant(layout.scales), constant(layout.multipliers),
        tile,
    )  # fmt: skip
    if layout.zeros is not None:
        offsets = -values_of(matrix[3], rows, done, constant(layout.zeros), tile) * steps
    elif layout.offsets is not None:
        offsets = _nested(
            matrix[6], matrix[7], rows, done, constant(layout.offsets), constant(layout.minimums),
            tile,
        )  # fmt: skip
    if layout.zeros is None and layout.offsets is None:
        found *= _repeated(steps, tile)
    else:
        found = tl.fma(found, _repeated(steps, tile), _repeated(offsets, tile))
    return found
