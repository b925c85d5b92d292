"""Tensors on their way into a model, a piece at a time."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, cat, uint8

from kvfork.models.spec import ModelSpec, Weight


class Piece(NamedTuple):
    """A stored tensor, or for matrices perhaps only the part from `first` on along axis 0.

    A matrix in one of GGUF's formats comes as that format's blocks, in uint8: [output, byte] or
    [expert, output, byte], even if its weight is `transposed`. One in a checkpoint's format comes
    likewise, with each output's fields end to end. Fingerprints are of these bytes.
    """

    name: str
    tensor: Tensor
    first: int = 0
    outputs: range | None = None  # Of stacked experts: it has only these of each one's outputs.


def parts_of(spec: ModelSpec, pieces: Iterable[Piece]) -> Iterator[tuple[Weight, int, Tensor]]:
    """Each weight that a piece holds, where it begins along that weight's axis 0, and a view.

    A weight whose `part` has several ranges may come once for each.
    """
    for name, stored, start, outputs in pieces:
        for weight in spec.weights[name]:
            tensor, runs = stored.detach(), weight.runs
            if outputs is not None and runs:
                if runs != (outputs,):
                    continue
                runs = ()
            if weight.transposed and tensor.dtype != uint8:
                tensor = tensor.mT
            if not runs:
                found = [(start, tensor)]
            elif weight.matrix and tensor.ndim == 2:
                found = list(_rows_among(runs, tensor, start))
            else:
                found = [(start, select(tensor, runs, -2 if weight.matrix else -1))]
            yield from ((weight, first, view) for first, view in found if view.numel())


def select(tensor: Tensor, runs: tuple[range, ...], axis: int) -> Tensor:
    """Those ranges of an axis, end to end. Only one range gives a view."""
    first = tensor.movedim(axis, 0)
    views = [first[run.start : run.stop : run.step].movedim(0, axis) for run in runs]
    return views[0] if len(views) == 1 else cat(views, axis)


def _rows_among(runs: tuple[range, ...], rows: Tensor, start: int) -> Iterator[tuple[int, Tensor]]:
    """Each range's share of `rows`, which begin at `start`, and where that lies among all."""
    joined = 0
    for run in runs:
        skipped = bisect_left(run, start)
        rest = run[skipped:]
        if rest:
            yield joined + skipped, rows[rest.start - start : rest.stop - start : rest.step]
        joined += len(run)
