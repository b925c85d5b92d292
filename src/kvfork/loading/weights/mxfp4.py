"""gpt-oss's experts as they are published: NAME_blocks and NAME_scales in place of NAME."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from kvfork.loading.weights.mapped import MappedTensors
from kvfork.models.packing.gguf_blocks import mxfp4_blocks
from kvfork.models.pieces import Piece
from kvfork.models.spec import Shape

BLOCK = 32


class Mxfp4(NamedTuple):
    """The stored names."""

    blocks: str  # [expert, output, block, byte]. Byte i has value 2i, and 2i + 1 above it.
    scales: str  # [expert, output, block]

    @classmethod
    def names(cls, name: str) -> "Mxfp4":
        return cls(f"{name}_blocks", f"{name}_scales")

    @classmethod
    def checked(
        cls, name: str, shape: Shape, found: Mapping[str, str], tensors: MappedTensors
    ) -> "Mxfp4":
        experts, inputs, outputs = shape
        if inputs % BLOCK:
            raise ValueError(f"{name} cannot be in MXFP4, since it has {inputs} inputs")
        blocks = experts, outputs, inputs // BLOCK
        for part, wanted in zip(cls.names(name), ((*blocks, BLOCK // 2), blocks), strict=True):
            if part not in found:
                raise ValueError(f"the checkpoint has no tensor {part}")
            tensor = tensors[found[part]]
            if tensor.shape != wanted or tensor.dtype != torch.uint8:
                raise ValueError(
                    f"{part} is {tensor.dtype} of shape {tuple(tensor.shape)}; MXFP4 and the "
                    f"config say torch.uint8 of {wanted}"
                )
        return cls(*(found[part] for part in cls.names(name)))

    def pieces(self, name: str, tensors: MappedTensors) -> Iterator[Piece]:
        for first, count in tensors.cuts(self.blocks):
            codes, scales = (tensors.read(one, first, count) for one in self)
            yield Piece(name, mxfp4_blocks(codes, scales), first)
