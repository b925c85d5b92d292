"""Runs a classification head on final states. It is small, so one form serves every backend."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from kvfork.models.classifier import ClassifierSpec
from kvfork.models.pieces import Piece
from kvfork.models.spec import weights_in


class Classifier:
    def __init__(self, spec: ClassifierSpec, device: torch.device) -> None:
        self.spec = spec
        self._device = device
        self._names = {weight.name for weight in weights_in(spec.layers)}
        self._tensors: dict[str, Tensor] = {}

    def taking(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Keep a copy of its own pieces, which come whole, and pass on the others."""
        for piece in pieces:
            if piece.name in self._names:
                own = piece.tensor.detach().to(self._device, torch.float32, copy=True)
                self._tensors[piece.name] = own.contiguous()
            else:
                yield piece

    def logits(self, x: Tensor) -> Tensor:
        """Of one final state, since PyTorch's products change their bits with a batch."""
        for at, layer in enumerate(self.spec.layers):
            x = self._tensors[layer.weight.name] @ (x.relu() if at else x)
            x = x + self._tensors[layer.bias.name] if layer.bias else x
        return x
