"""Tensors on their way into a model, a piece at a time."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, uint8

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
    """Each weight that a piece holds, where it begins along that weight's axis 0, and a view."""
    for name, stored, start, outputs in pieces:
        for weight in spec.weights[name]:
            tensor, first, part = stored.detach(), start, weight.part
            if outputs is not None and part is not None:
                if part != outputs:
                    continue
                part = None
            if weight.transposed and tensor.dtype != uint8:
                tensor = tensor.mT
            if part is not None and weight.matrix and tensor.ndim == 2:
                first = bisect_left(part, start)
                part = range(part.start - start, part.stop - start, part.step)[first:]
            if part is not None:
                some = slice(part.start, max(0, part.stop), part.step)
                tensor = tensor[..., some, :] if weight.matrix else tensor[..., some]
            if tensor.numel():
                yield weight, first, tensor
