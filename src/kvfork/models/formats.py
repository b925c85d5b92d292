"""The formats that a matrix can have, and their sizes: see docs/kernels.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from typing import NamedTuple

from kvfork.models.spec import ModelSpec, Weight

GROUP = 32  # The native kernels pad a matrix's outputs and inputs to a multiple of it.
SLICE = 256
FLOAT_BITS = {"float16": 16, "bfloat16": 16, "float32": 32}


class Field(NamedTuple):
    """Numbers along a row. Those of under 8 bits fill each byte from its lowest bit on.

    kind: what a number stands for
        uint, int8, or a key of `FLOAT_BITS`: itself
        odd: 2n + 1
        fp8, fp4: a float with 4 bits of exponent and 3 of fraction, or with 2 and 1
        power: 2^(n - 127)
        IQ4_NL: an entry of that GGUF type's table
        any other GGUF type: an entry of its grid, which has a value for each input of the `span`
    """

    kind: str
    bits: int
    span: int = 1  # The inputs that share a number. 0 is all of them.

    def count(self, inputs: int) -> int:
        return -(-inputs // self.span) if self.span else 1

    def bytes(self, inputs: int) -> int:
        return -(-self.count(inputs) * self.bits // 8)


@dataclass(frozen=True)
class Format:
    """A weight is (±codes - zero - zeros) * (multipliers * scales) + minimums * offsets.

    Whatever is None is left out. The torch and Triton backends keep a tensor for each field.
    """

    codes: Field
    scales: Field
    zero: int = 0
    high: Field | None = None  # More bits of the codes, above their own.
    signs: Field | None = None  # 1 is minus.
    zeros: Field | None = None
    multipliers: Field | None = None
    minimums: Field | None = None
    offsets: Field | None = None
    fp8_activations: bool = False  # Its products may round their inputs to FP8.
    # The bytes that the native kernels keep for each `GROUP` inputs, and for each `SLICE` besides.
    native: tuple[int, int] = field(default=(0, 0), compare=False)
    # The values and the bytes of a block, if it is a type of GGUF's.
    block: tuple[int, int] | None = field(default=None, compare=False)

    @cached_property
    def fields(self) -> dict[str, Field]:
        found = {one.name: getattr(self, one.name) for one in fields(self)}
        return {name: one for name, one in found.items() if isinstance(one, Field)}


def _uint(bits: int, span: int = 1) -> Field:
    return Field("uint", bits, span)


def _half(span: int) -> Field:
    return Field("float16", 16, span)


def _nested(bits: int, kind: str = "float16", block: tuple[int, int] | None = None) -> Format:
    unit, steps = Field(kind, 16, SLICE), _uint(8, GROUP)
    return Format(
        _uint(4), unit, high=_uint(1) if bits == 5 else None, multipliers=steps, minimums=steps,
        offsets=unit, native=(4 * bits, 16), block=block,
    )  # fmt: skip


def _small(bits: int, offsets: bool = False) -> Format:
    size = 4 * bits + 2 + 2 * offsets
    return Format(
        _uint(4 if bits == 5 else bits), _half(GROUP), 0 if offsets else 1 << bits - 1,
        high=_uint(1) if bits == 5 else None, offsets=_half(GROUP) if offsets else None,
        native=(size, 0), block=(GROUP, size),
    )  # fmt: skip


def _grid(name: str, bits: int, span: int, scaled: int, size: int) -> Format:
    high = _uint(bits - 8, span) if bits > 8 else None
    return Format(
        Field(name, 8, span), _half(SLICE), high=high, signs=_uint(1),
        multipliers=Field("odd", 4, scaled), block=(SLICE, size),
        native=(GROUP // span + 4, 2 + SLICE // scaled // 2 + (bits - 8) * SLICE // span // 8),
    )  # fmt: skip


_BYTES = Field("int8", 8, 16)
GGUF_FORMATS = {
    "Q8_0": _small(8),
    "Q4_0": _small(4),
    "Q4_1": _small(4, offsets=True),
    "Q5_0": _small(5),
    "Q5_1": _small(5, offsets=True),
    "Q2_K": Format(
        _uint(2), _half(SLICE), multipliers=_uint(4, 16), minimums=_uint(4, 16),
        offsets=_half(SLICE), native=(8, 20), block=(SLICE, 84),
    ),
    "Q3_K": Format(
        _uint(2), _half(SLICE), 4, _uint(1), multipliers=_BYTES, native=(12, 18), block=(SLICE, 110)
    ),
    "Q4_K": _nested(4, block=(SLICE, 144)),
    "Q5_K": _nested(5, block=(SLICE, 176)),
    "Q6_K": Format(
        _uint(4), _half(SLICE), 32, _uint(2), multipliers=_BYTES, native=(24, 18),
        block=(SLICE, 210),
    ),
    "IQ2_XXS": _grid("IQ2_XXS", 8, 8, 32, 66),
    "IQ2_XS": _grid("IQ2_XS", 9, 8, 16, 74),
    "IQ2_S": _grid("IQ2_S", 10, 8, 16, 82),
    "IQ3_XXS": _grid("IQ3_XXS", 8, 4, 32, 98),
    "IQ3_S": _grid("IQ3_S", 9, 4, 32, 110),
    "IQ4_NL": Format(Field("IQ4_NL", 4), _half(GROUP), native=(18, 0), block=(GROUP, 18)),
    "IQ4_XS": Format(
        Field("IQ4_NL", 4), _half(SLICE), multipliers=Field("int8", 8, GROUP), native=(16, 10),
        block=(SLICE, 136),
    ),
    "MXFP4": Format(Field("fp4", 4), Field("power", 8, GROUP), native=(16, 8), block=(GROUP, 17)),
}  # fmt: skip
# kvfork's own come as floats. The native kernels rotate them first, and have their own fields.
OWN_FORMATS = {
    "int8": Format(_uint(8), Field("bfloat16", 16, 64), 128, native=(32, 8)),
    "int5": _nested(5, "bfloat16"),
    "int4": _nested(4, "bfloat16"),
}
_NVFP4 = Format(
    Field("fp4", 4), Field("float32", 32, 0), multipliers=Field("fp8", 8, 16), native=(18, 4)
)


def scaled_format(codes: str, span: int, scales: str, zeros: bool = False) -> str:
    """The name of a checkpoint's format, in which a `span` of inputs has a scale of some dtype.

    `codes` are U4, U8, FP8, or FP8W for FP8 with activations of 16 bits.
    """
    return f"{codes}-{span}-{scales}{'-zeros' * zeros}"


@cache
def format_of(name: str) -> Format:
    if known := {**GGUF_FORMATS, **OWN_FORMATS, "NVFP4": _NVFP4}.get(name):
        return known
    codes, span, kind, *zeros = name.split("-")
    scales = Field(kind, FLOAT_BITS[kind], int(span))
    if codes.startswith("FP8"):
        return Format(Field("fp8", 8), scales, fp8_activations=codes == "FP8", native=(34, 4))
    bits, spans = int(codes[1:]), SLICE // math.gcd(scales.span, SLICE // 2)
    return Format(
        _uint(bits), scales, 0 if zeros else 1 << bits - 1,
        zeros=_uint(8, scales.span) if zeros else None,
        native=(4 * bits, spans * (scales.bits // 8 + len(zeros))),
    )  # fmt: skip


def packed_format(weight: Weight) -> Format | None:
    """None if it is in floats: those of the model's dtype, or "float32"."""
    return format_of(weight.format) if weight.format and weight.format != "float32" else None


def native_bytes(weight: Weight, itemsize: int) -> int:
    """`itemsize` is that of the model's dtype."""
    if not (form := packed_format(weight)):
        return math.prod(weight.shape) * (4 if weight.format else itemsize)
    *experts, outputs, inputs = weight.shape
    row = -(-inputs // GROUP) * form.native[0] + -(-inputs // SLICE) * form.native[1]
    return math.prod(experts) * -(-outputs // GROUP) * GROUP * row


def tensor_bytes(weight: Weight, itemsize: int) -> int:
    """Likewise on the torch and Triton backends."""
    if not (form := packed_format(weight)):
        return math.prod(weight.shape) * itemsize
    *rows, inputs = weight.shape
    return math.prod(rows) * sum(one.bytes(inputs) for one in form.fields.values())


def weight_bytes(
    spec: ModelSpec, itemsize: int, size: Callable[[Weight, int], int] = native_bytes
) -> int:
    """Of all the weights."""
    return sum(size(one, itemsize) for parts in spec.weights.values() for one in parts)
