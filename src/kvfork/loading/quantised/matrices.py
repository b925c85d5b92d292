"""Finds the tensors of each quantised matrix among a checkpoint's."""

import re
from collections import defaultdict

from kvfork.loading.quantised.awq_gptq import read_qweight
from kvfork.loading.quantised.module import Module, StoredMatrix
from kvfork.loading.quantised.scaled import ScaledReader
from kvfork.loading.weights.mapped import MappedTensors
from kvfork.loading.weights.names import Names
from kvfork.models.schemes import Quantisation
from kvfork.models.spec import Shape

_PART = re.compile(
    r"(.+)\.(qweight|qzeros|scales|g_idx"
    r"|weight_(?:packed|scale|scale_inv|zero_point|global_scale|g_idx))"
)
_OF_STACK = re.compile(r"(.+_proj)_(scale|scale_inv)")  # Experts in one tensor.
# Activations and the cache are rounded less here, or by scales of their own.
_NOT_NEEDED = re.compile(
    r"[._]((input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)|weight_shape)$"
)


def part_of(stored: str, names: Names) -> tuple[str, str] | None:
    """The name that the tensor's matrix would have in floats, and which part of it this is."""
    if names.own(stored) is not None:
        return None
    if match := _PART.fullmatch(stored):
        return f"{match[1]}.weight", match[2]
    match = _OF_STACK.fullmatch(stored)
    return (match[1], f"weight_{match[2]}") if match else None


class QuantisedMatrices:
    """They go by the names that they would have in floats."""

    def __init__(
        self, names: Names, tensors: MappedTensors, quantisation: Quantisation | None
    ) -> None:
        self._tensors, self._quantisation = tensors, quantisation
        self._parts = defaultdict[str, dict[str, str]](dict)
        plain = []
        for stored in tensors:
            if quantisation and (part := part_of(stored, names)):
                self._parts[part[0]][part[1]] = stored
            elif names.own(stored) or not (quantisation and _NOT_NEEDED.search(stored)):
                plain.append(stored)
        self.names = list(dict.fromkeys([*plain, *self._parts]))  # Of all that the files have.

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def unexplained(self, extra: list[str]) -> list[str]:
        """Those that may be left out. Any that could bear on a quantised matrix is refused."""
        left = []
        for name in extra:
            module, _, last = name.rpartition(".")
            if name not in self and f"{module}.weight" not in self:
                left.append(name)
            elif last != "bias" or self._tensors[name].any():  # AutoGPTQ saves biases of zeros.
                stored = min(self._parts[name].values()) if name in self else name
                raise ValueError(f"the checkpoint has a tensor {stored}, which kvfork cannot apply")
        return left

    def matrix(self, name: str, shape: Shape, expert: int | None = None) -> StoredMatrix:
        assert self._quantisation
        stored = self._parts[name] | ({"weight": name} if name in self._tensors else {})
        *experts, outputs, inputs = shape
        module = Module(
            self._tensors, name.removesuffix(".weight"), stored, outputs, inputs, expert, *experts
        )
        if self._quantisation.method in ("awq", "gptq"):
            return read_qweight(module, self._quantisation)
        return ScaledReader(module, self._quantisation).matrix()
