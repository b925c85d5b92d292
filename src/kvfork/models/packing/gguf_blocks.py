"""From GGUF's blocks to fields, with no value changed. `csrc/formats/gguf.h` has their diagrams."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from kvfork.models.formats import GGUF_FORMATS
from kvfork.models.packing.fields import Fields, packed_fields, unpack_bits

Numbers = dict[str, Tensor]  # Each is [block, number].


def fields_of_blocks(rows: Tensor, name: str) -> Fields:
    """`rows` are [output, byte]."""
    form = GGUF_FORMATS[name]
    assert form.block
    numbers = _READERS[name](rows.reshape(-1, form.block[1]))
    return packed_fields(form, **{key: one.reshape(len(rows), -1) for key, one in numbers.items()})


def mxfp4_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    """From [..., block, byte], where byte i has value 2i, and 2i + 1 above it.

    GGUF's blocks have the scale, and then byte i with value i, and i + 16 above it.
    """
    early, late = codes.chunk(2, -1)
    blocks = early.new_empty(*early.shape[:-1], 17)
    blocks[..., 0] = scales
    blocks[..., 1::2] = early & 0x0F | late << 4
    blocks[..., 2::2] = early >> 4 | late & 0xF0
    return blocks.flatten(-2)


def _float16(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _layers(data: Tensor, bits: int, width: int) -> Tensor:
    """Each run of `width` bytes has as many numbers in its lowest bits, the next above, and on."""
    runs = data.unflatten(1, (-1, width))
    return torch.stack([runs >> at & (1 << bits) - 1 for at in range(0, 8, bits)], 2).flatten(1)


def _small(blocks: Tensor, bits: int, floats: int) -> Numbers:
    rest = blocks[:, 2 * floats :]
    codes = rest ^ 128 if bits == 8 else _layers(rest[:, -16:], 4, 16)
    if bits == 5:
        codes |= unpack_bits(rest[:, :4], 1) << 4
    return {"codes": codes, "scales": _float16(blocks[:, :2]), "offsets": _float16(blocks[:, 2:4])}


def _q2_k(blocks: Tensor) -> Numbers:
    steps, codes, scales, offsets = blocks.split([16, 64, 2, 2], 1)
    return {
        "codes": _layers(codes, 2, 32), "multipliers": steps & 15, "minimums": steps >> 4,
        "scales": _float16(scales), "offsets": -_float16(offsets),
    }  # fmt: skip


def _q3_k(blocks: Tensor) -> Numbers:
    high, codes, low_steps, high_steps, scales = blocks.split([32, 64, 8, 4, 2], 1)
    return {
        "codes": _layers(codes, 2, 32) | _layers(high, 1, 32) << 2,
        "multipliers": (_layers(low_steps, 4, 8) | _layers(high_steps, 2, 4) << 4) - 32,
        "scales": _float16(scales),
    }


def _nested(blocks: Tensor, bits: int) -> Numbers:
    scales, offsets, steps, depths, rest = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    codes = _layers(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _layers(blocks[:, 16:48], 1, 32) << 4
    return {
        "codes": codes, "scales": _float16(scales), "offsets": -_float16(offsets),
        "multipliers": torch.cat([steps & 63, rest & 15 | steps >> 6 << 4], 1),
        "minimums": torch.cat([depths & 63, rest >> 4 | depths >> 6 << 4], 1),
    }  # fmt: skip


def _q6_k(blocks: Tensor) -> Numbers:
    low, high, steps, scales = blocks.split([128, 64, 16, 2], 1)
    codes = _layers(low, 4, 64) | _layers(high, 2, 32) << 4
    return {"codes": codes, "multipliers": steps, "scales": _float16(scales)}


def _iq4_xs(blocks: Tensor) -> Numbers:
    scales, high, low, codes = blocks.split([2, 2, 4, 128], 1)
    steps = (unpack_bits(low, 4) | unpack_bits(high, 2) << 4) - 32
    return {"codes": _layers(codes, 4, 16), "multipliers": steps, "scales": _float16(scales)}


def _mxfp4(blocks: Tensor) -> Numbers:
    return {"codes": _layers(blocks[:, 1:], 4, 16), "scales": blocks[:, :1]}


def _with_parity(signs: Tensor) -> Tensor:
    """Of each eight, only seven are stored. The last makes the number of minuses even."""
    return torch.cat([signs, signs.sum(-1, keepdim=True, dtype=torch.uint8) & 1], -1)


def _xxs(blocks: Tensor, codes: Tensor, words: Tensor) -> Numbers:
    """A group's word is four times seven signs, and then its multiplier."""
    signs = _with_parity(unpack_bits(words, 1)[..., :28].unflatten(-1, (4, 7)))
    steps, scales = words[..., 3] >> 4, _float16(blocks[:, :2])
    return {"codes": codes, "signs": signs, "multipliers": steps, "scales": scales}


def _iq2_xxs(blocks: Tensor) -> Numbers:
    return _xxs(blocks, *blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2))


def _iq3_xxs(blocks: Tensor) -> Numbers:
    return _xxs(blocks, blocks[:, 2:66], blocks[:, 66:].unflatten(1, (8, 4)))


def _iq2_xs(blocks: Tensor) -> Numbers:
    scales, pairs, steps = blocks.split([2, 64, 8], 1)
    low, rest = pairs[:, ::2], unpack_bits(pairs[:, 1::2, None], 1)
    return {
        "codes": low | rest[..., 0].short() << 8, "signs": _with_parity(rest[..., 1:]),
        "multipliers": unpack_bits(steps, 4), "scales": _float16(scales),
    }  # fmt: skip


def _signed_grid(
    scales: Tensor, low: Tensor, high: Tensor, signs: Tensor, steps: Tensor
) -> Numbers:
    high = unpack_bits(high, 8 * high.shape[1] // low.shape[1])
    return {
        "codes": low | high.short() << 8, "signs": unpack_bits(signs, 1),
        "multipliers": unpack_bits(steps, 4), "scales": _float16(scales),
    }  # fmt: skip


def _iq2_s(blocks: Tensor) -> Numbers:
    scales, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], 1)
    return _signed_grid(scales, low, high, signs, steps)


_READERS: Mapping[str, Callable[[Tensor], Numbers]] = {
    "Q8_0": partial(_small, bits=8, floats=1),
    "Q4_0": partial(_small, bits=4, floats=1),
    "Q4_1": partial(_small, bits=4, floats=2),
    "Q5_0": partial(_small, bits=5, floats=1),
    "Q5_1": partial(_small, bits=5, floats=2),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_nested, bits=4),
    "Q5_K": partial(_nested, bits=5),
    "Q6_K": _q6_k,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": lambda blocks: _signed_grid(*blocks.split([2, 64, 8, 32, 4], 1)),
    "IQ4_NL": partial(_small, bits=4, floats=1),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
