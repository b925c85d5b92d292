"""What the kernels are told, as constants, about a product whose matrices stay packed."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
from packaging.version import Version

from kvfork.backends.torch.packed import Joined, Matrix, Packed
from kvfork.backends.triton.product_tiles import Tile
from kvfork.models.formats import Field, Format
from kvfork.models.packing.fields import table_of

FIELDS = ("codes", "high", "signs", "zeros", "scales", "multipliers", "offsets", "minimums")
PROMOTED = 128  # Tensor cores add up FP8 in few bits, so float32 takes over after so many inputs.
# The inputs are cut into stretches, until outputs times stretches are enough to fill a chip.
ENOUGH_OUTPUTS, MOST_STRETCHES = 32_768, 8
SHORTEST_STRETCH, WIDEST_INPUT_TILE = 512, 256
MOST_LONE_WORDS = 16  # That a row of a wide tile loads, each for one number.
# Triton 3.6 spills thousands of bytes on 128 inputs of codes that are widened two by two.
_PAIRS_SPILL = Version(triton.__version__).release < (3, 7)


class Part(NamedTuple):
    """One matrix of a product."""

    format: Format | None  # None if it is in floats.
    outputs: int
    ordered: bool


@dataclass(frozen=True)
class Numbers:
    """How a tile reads a `Field`."""

    kind: str
    bits: int
    span: int
    last: int  # Of a row's numbers.
    stride: int  # From row to row, in bytes.
    count: int  # For each row of a tile. Where spans straddle tiles, numbers are repeated.
    in_words: bool  # Whether they fill whole words of 32 bits, which can be loaded together.

    @classmethod
    def of(cls, field: Field, inputs: int, tile: int) -> "Numbers":
        count, stride = tile // math.gcd(field.span, tile), field.bytes(inputs)
        in_words = count * field.span == tile and count * field.bits >= 32 and not stride % 4
        return cls(*field, field.count(inputs) - 1, stride, count, in_words)


@dataclass(frozen=True)
class Layout:
    """A `Format` for one tile. With no `codes`, the matrix is in floats."""

    codes: Numbers | None = None
    high: Numbers | None = None
    signs: Numbers | None = None
    zeros: Numbers | None = None
    scales: Numbers | None = None
    multipliers: Numbers | None = None
    offsets: Numbers | None = None
    minimums: Numbers | None = None
    zero: int = 0
    levels: int = 0  # IQ4_NL's table: 16 signed bytes, the first lowest.
    in_fp8: bool = False  # The codes go to the tensor cores as they are.
    ordered: bool = False  # Its x was reordered, and so has a row for each choice.


def matrices_of(weight: Matrix) -> tuple[torch.Tensor | Packed, ...]:
    return weight.parts if isinstance(weight, Joined) else (weight,)


def parts_of(weight: Matrix) -> tuple[Part, ...]:
    return tuple(
        Part(one.format, one.shape[-2], one.order is not None)
        if isinstance(one, Packed)
        else Part(None, one.shape[-2], False)
        for one in matrices_of(weight)
    )


@cache
def narrowed(tile: Tile, parts: tuple[Part, ...], inputs: int) -> Tile:
    """With fewer inputs, for matrices that take more registers or shared memory for each."""
    most = tile.inputs
    for form, _, _ in parts:
        if not form or form.codes.kind.startswith("IQ") or (_PAIRS_SPILL and _in_pairs(form)):
            most = min(most, 64)
        for field in form.fields.values() if form else ():
            numbers = Numbers.of(field, inputs, tile.inputs)
            if not numbers.in_words and numbers.count > MOST_LONE_WORDS:  # Odd rows or spans.
                most = min(most, 32)
    return tile._replace(inputs=most)


def _in_pairs(form: Format) -> bool:
    return form.codes.kind == "uint" and form.codes.bits < 8


def runs_in_fp8(form: Format | None, inputs: int, dtype: torch.dtype, capability: int) -> bool:
    """Where scales change between two promotions, or rows are not aligned, codes are widened."""
    if not (form and form.fp8_activations and dtype.itemsize == 2 and capability >= 89):
        return False
    return not (form.scales.span % PROMOTED or inputs % 16)


@cache
def layout_of(part: Part, inputs: int, tile: int, in_fp8: bool) -> Layout:
    if not (form := part.format):
        return Layout()
    tile, levels = PROMOTED if in_fp8 else tile, 0
    if form.codes.kind == "IQ4_NL" and (table := table_of(form)) is not None:
        levels = int.from_bytes(table.to(torch.int8).numpy().tobytes(), "little")
    found = dict(form.fields)
    if _in_pairs(form):
        # A thread's operand has neighbours two by two, so one shift serves both.
        found |= {k: Field("pair", 2 * found[k].bits, 2) for k in found.keys() & {"codes", "high"}}
    fields = {name: Numbers.of(one, inputs, tile) for name, one in found.items()}
    return Layout(**fields, zero=form.zero, levels=levels, in_fp8=in_fp8, ordered=part.ordered)


def stretch_of(size: tuple[int, ...], in_fp8: bool) -> int:
    """The inputs of one chain. It bears on the bits, so it depends on the matrix alone.

    Widening takes more time than reading, so even one row needs every processor. Experts bring
    programs enough, and FP8's promotion leaves no registers for a third sum.
    """
    *experts, outputs, inputs = size
    count = min(MOST_STRETCHES, ENOUGH_OUTPUTS // outputs, inputs // SHORTEST_STRETCH)
    if experts or in_fp8 or count < 2:
        return inputs
    return -(-inputs // (count * WIDEST_INPUT_TILE)) * WIDEST_INPUT_TILE
