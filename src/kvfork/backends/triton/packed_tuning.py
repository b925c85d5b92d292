"""What the tuner needs for packed matrices: the tiles to try, and random fields."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kvfork.backends.torch.packed import Packed
from kvfork.backends.triton.launching import Chip
from kvfork.backends.triton.packed_layouts import narrowed, runs_in_fp8, stretch_of
from kvfork.backends.triton.product_tiles import Tile
from kvfork.backends.triton.products import Shape
from kvfork.models.formats import GROUP, Format

# Each has at least 64 outputs for 4 warps, so that all use one kind of instruction.
WIDENING_TILES = (
    Tile(16, 64, 128, 4, 4, spread=True, resident=3),
    Tile(32, 64, 128, 4, 3, spread=True),
    Tile(64, 64, 128, 4, 3, spread=True),
    Tile(128, 128, 64, 8, 4, spread=True),
    Tile(128, 128, 64, 8, 4),
)
WIDEST_TILE = Tile(256, 128, 64, 8, 4)
FP8_TILES = (
    Tile(16, 64, 256, 4, 5),
    Tile(32, 64, 256, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 128, 8, 4),
    Tile(128, 64, 128, 4, 4),
    Tile(128, 128, 128, 8, 5),
)
MOST_SPREAD_ROWS = 512  # More fill a chip as they are, and their sums would take much memory.
_SMALL_FIELDS = 4 << 10  # Room in shared memory for what a stage's estimate leaves out.


def candidates(shape: Shape, rows: int, chip: Chip) -> list[Tile]:
    """The tiles that may suit, with as many of their stages as fit."""
    found = [shape.plain]
    for tile in _within_registers(shape, chip):
        # Few rows in a wide tile waste arithmetic, and many in a narrow one widen too often.
        suits = tile.rows <= max(rows, 32) and min(rows, MOST_SPREAD_ROWS) <= 4 * tile.rows
        stage = max(_stage(tile, one.format, shape, chip) for one in shape.parts)
        stages = min(tile.stages, (chip.shared_memory - _SMALL_FIELDS) // stage)
        if suits and stages > 1 and (rows <= MOST_SPREAD_ROWS or not tile.spread):
            found.append(tile._replace(stages=stages))
    return list(dict.fromkeys(found))


def _within_registers(shape: Shape, chip: Chip) -> Iterator[Tile]:
    """The limits are where the compiler was seen to spill."""
    inputs, forms = shape.size[-1], [part.format for part in shape.parts]
    if any(runs_in_fp8(form, inputs, shape.dtype, chip.capability) for form in forms):
        yield from FP8_TILES
        return
    lean, stretched = all(map(_is_lean, forms)), stretch_of(shape.size, False) < inputs
    for usual in WIDENING_TILES:
        tile = narrowed(usual, shape.parts, inputs)._replace(
            spread=usual.spread and stretched, resident=usual.resident if lean else 1
        )
        crowded = chip.capability < 90  # Both operands are in registers.
        two_sums = stretched and not tile.spread
        if (crowded and tile.rows > 64) or (two_sums and not lean):
            tile = tile._replace(inputs=32)
        if crowded and not lean and tile.rows >= 64:
            tile = tile._replace(outputs=64, inputs=min(tile.inputs, 32 if forms[1:] else 64))
        yield tile
    if lean and chip.capability == 90 and not (stretched or shape.logits or shape.size[2:]):
        yield narrowed(WIDEST_TILE, shape.parts, inputs)


def _is_lean(form: Format | None) -> bool:
    """Whether it widens in so few registers that it can have the tightest tiles."""
    if not (form and form.codes.kind == "uint"):
        return False
    return (form.multipliers or form.scales).span % GROUP == 0


def _stage(tile: Tile, form: Format | None, shape: Shape, chip: Chip) -> int:
    """About the bytes that a stage takes in shared memory."""
    in_fp8 = runs_in_fp8(form, shape.size[-1], shape.dtype, chip.capability)
    line = 2 * tile.inputs
    if form:  # A grid's entries are loaded ahead too, in float32.
        line = sum(max(4, one.bytes(tile.inputs)) for one in form.fields.values())
        line += 4 * tile.inputs * bool(form.signs)
    return tile.rows * tile.inputs * (1 if in_fp8 else 2) + tile.outputs * line


def random_packed(
    form: Format, size: tuple[int, ...], dtype: torch.dtype, ordered: bool, random: torch.Generator
) -> Packed:
    """Weights whose products neither overflow float16 nor vanish beside a bias."""
    device, inputs = random.device, size[-1]
    matrix = Packed.empty(form, size, dtype, device)
    for name, numbers in matrix.fields.items():
        _randomise(numbers, form.fields[name].kind, random)
    factor = inputs**-0.5 / matrix.outputs(slice(1)).floats().square().mean().sqrt()
    for numbers in filter(torch.is_floating_point, matrix.fields.values()):
        numbers *= factor
    if not ordered:
        return matrix
    order = torch.rand((*size[:-2], inputs), generator=random, device=device).argsort().float()
    return replace(matrix, order=order)


def _randomise(numbers: Tensor, kind: str, random: torch.Generator) -> None:
    if numbers.is_floating_point():
        numbers.uniform_(0.5, 1, generator=random)
    elif kind == "power":
        numbers.random_(118, 122, generator=random)
    else:
        numbers.random_(generator=random)
        if kind == "fp8":
            numbers &= 0xF7  # No NaN has that bit clear.
