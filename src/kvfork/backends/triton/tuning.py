"""Times a model's products in many tiles, and keeps the fastest that change no bit.

Triton's own tuner compares no results, and would run in the middle of a step. The choices go into
Triton's cache, beside the kernels.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from statistics import median

import torch
import triton
from torch import Tensor
from tqdm.auto import tqdm
from triton.runtime.cache import get_cache_manager

from kvfork.backends.torch.packed import Joined, Packed
from kvfork.backends.torch.weights import Linear
from kvfork.backends.triton import packed_tuning, products
from kvfork.backends.triton.launching import Chip
from kvfork.backends.triton.packed_layouts import Part
from kvfork.backends.triton.products import PLAIN, Lists, Shape, Tile

VERSION, FILE = 1, "kvfork-tiles.json"
# So many fill any chip, and more would only take memory.
MOST_OUTPUTS, MOST_EXPERTS = 32_768, 32
TIMINGS, FILLS, FILLER_BYTES = 11, 6, 256 << 20
# All that bears on what a product compiles to.
SOURCES = (
    "elementwise", "interpreter", "launching", "lora_kernels", "packed_kernels", "packed_layouts",
    "packed_products", "packed_tuning", "product_kernels", "product_tiles", "products", "unpacking",
)  # fmt: skip
TILES = (
    Tile(16, 16, 128, 2, 8),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 64, 128, 4, 4),
    Tile(32, 32, 128, 4, 7),
    Tile(32, 64, 128, 4, 4),
    Tile(64, 32, 128, 4, 7),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 32, 256, 4, 4, described=True),
    Tile(64, 128, 128, 4, 4, described=True),
    Tile(128, 64, 128, 4, 4, described=True),
    Tile(128, 128, 64, 4, 3, described=True),
    Tile(128, 128, 64, 8, 6, described=True),
    Tile(128, 256, 64, 8, 4, described=True),
)


def candidates(shape: Shape, rows: int, chip: Chip) -> list[Tile]:
    """The tiles that may suit, with as many of their stages as fit."""
    if shape.parts:
        return packed_tuning.candidates(shape, rows, chip)
    found = [PLAIN]
    describable = chip.capability in (90, 100) and len(shape.size) == 2 and not shape.size[1] % 8
    for tile in TILES:
        outputs = max(32, tile.outputs) if shape.activation else tile.outputs
        stage = (tile.rows + outputs) * tile.inputs * shape.dtype.itemsize
        suits = tile.rows <= max(rows, 64) and rows <= tile.rows**2 // 4
        # On Blackwell, 128 sums a thread would spill registers.
        spills = chip.capability >= 100 and tile.rows * tile.outputs >= 128 * 32 * tile.warps
        if suits and (describable or not tile.described) and not spills:
            found.append(tile._replace(stages=min(tile.stages, chip.shared_memory // stage)))
    return found


def tune(
    linears: Iterable[Linear], chip: Chip, device: torch.device
) -> dict[Shape, dict[int, Tile]]:
    """For each shape whose products are in 16 bits, a tile for each of its `row_counts`."""
    shapes = [shape for shape in dict.fromkeys(map(Shape.of, linears)) if shape.dtype.itemsize == 2]
    tuned = {shape: _stored(shape, chip) for shape in shapes}
    if not (new := [shape for shape in shapes if not tuned[shape]]):
        return tuned
    total, hidden = (
        sum(len(shape.row_counts) for shape in new),
        not (sys.stderr and sys.stderr.isatty()),
    )
    with tqdm(total=total, desc=f"Tuning for {chip.name}", leave=False, disable=hidden) as bar:
        for shape in new:
            try:
                for rows, tile in _fastest(shape, chip, device):
                    tuned[shape][rows] = tile
                    bar.update()
            except torch.OutOfMemoryError:
                tuned[shape] = {}
                logging.getLogger("kvfork").warning(
                    "kvfork multiplies by matrices of %s in a slow tile, since the GPU has no "
                    "memory left to time others. Start it once with a smaller kv_memory.",
                    shape.size,
                )
            else:
                contents = {"version": VERSION, "tiles": list(tuned[shape].values())}
                get_cache_manager(_key(shape, chip)).put(json.dumps(contents), FILE)
    return tuned


def milliseconds(action: Callable[[], object]) -> float:
    """On the device, with nothing in its cache."""
    filler = torch.empty(FILLER_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(TIMINGS)]
    for start, end in events:
        # Meanwhile the host gets ahead, or the gap between two launches would be timed too.
        for _ in range(FILLS):
            filler.zero_()
        start.record()
        action()
        end.record()
    events[-1][1].synchronize()
    return float(median(start.elapsed_time(end) for start, end in events))


def _fastest(shape: Shape, chip: Chip, device: torch.device) -> Iterator[tuple[int, Tile]]:
    random = torch.Generator(device).manual_seed(0)  # A trainer's own is left alone.
    linear = _random_linear(shape, random)
    # Rounding to 16 bits hides most differences, so results are compared on many rows.
    many = _product(linear, shape.row_counts[-1], random)
    expected = many(shape.plain)

    @cache
    def is_alike(tile: Tile) -> bool:
        try:
            return torch.equal(many(tile), expected)
        except torch.OutOfMemoryError:
            raise
        except (triton.TritonError, RuntimeError):  # A compiler may fail on any one tile.
            return False

    for rows in shape.row_counts:
        run, tiles = _product(linear, rows, random), filter(is_alike, candidates(shape, rows, chip))
        times = {tile: milliseconds(partial(run, tile)) for tile in tiles}
        yield rows, min(times, key=times.__getitem__, default=shape.plain)


def _random_linear(shape: Shape, random: torch.Generator) -> Linear:
    *experts, outputs, inputs = shape.size
    experts = [min(count, MOST_EXPERTS) for count in experts]

    def matrix(part: Part) -> Tensor | Packed:
        size = [*experts, min(part.outputs, MOST_OUTPUTS), inputs]
        if part.format:
            return packed_tuning.random_packed(
                part.format, tuple(size), shape.dtype, part.ordered, random
            )
        return _normal(size, shape.dtype, random).mul_(inputs**-0.5)

    matrices = tuple(map(matrix, shape.parts or [Part(None, outputs, False)]))
    weight = Joined(matrices) if matrices[1:] else matrices[0]
    bias = _normal(list(weight.shape[:-1]), shape.dtype, random) if shape.biased else None
    return Linear(weight, bias, shape.activation, shape.logits)


def _product(linear: Linear, rows: int, random: torch.Generator) -> Callable[[Tile], Tensor]:
    weight, device = linear.weight, random.device
    if len(weight.shape) == 2:
        x = _normal([rows, weight.shape[1]], weight.dtype, random)
        return partial(products.multiply, x, linear)
    # Routing is uneven: some experts have a quarter of the rows, and some all.
    sizes = torch.linspace(rows / 4, rows, weight.shape[0], device=device).int()
    choices = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(rows, device=device)
    lists = Lists(choices.int(), sizes, int(sizes.sum()))
    x = _normal([lists.total, weight.shape[2]], weight.dtype, random)
    return partial(products.by_expert, x, linear, lists)


def _normal(size: list[int], dtype: torch.dtype, random: torch.Generator) -> Tensor:
    return torch.randn(size, generator=random, dtype=dtype, device=random.device)


def _key(shape: Shape, chip: Chip) -> str:
    source = [Path(__file__).with_stem(name).read_text() for name in SOURCES]
    return sha256(
        repr((triton.__version__, source, TILES, PLAIN, chip, shape)).encode()
    ).hexdigest()


def _stored(shape: Shape, chip: Chip) -> dict[int, Tile]:
    """Nothing, if the file is missing, damaged or of another version."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        contents = json.loads(
            Path(get_cache_manager(_key(shape, chip)).get_file(FILE)).read_bytes()
        )
        tiles = dict(zip(shape.row_counts, (Tile(*one) for one in contents["tiles"]), strict=True))
        if contents["version"] == VERSION and all(
            tile in candidates(shape, rows, chip) for rows, tile in tiles.items()
        ):
            return tiles
    return {}
