"""The tensors of one quantised matrix, and what the readers of all layouts do with them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfork.loading.weights.mapped import MappedTensors
from kvfork.models.packing.fields import Fields, joined, pack_bits, unpack_bits
from kvfork.models.schemes import Scheme
from kvfork.models.spec import Shape, same_shape

REPACKED_VALUES = 1 << 20  # At a time. The allocator keeps what larger pieces would leave.
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Module:
    tensors: MappedTensors
    name: str
    stored: Mapping[str, str]  # The name of each tensor, by its last part.
    outputs: int
    inputs: int
    expert: int | None = None  # Its place along axis 0, if the tensors stack `experts`.
    experts: int = 0

    def checked(self, key: str, shape: Shape | None, *dtypes: torch.dtype) -> Tensor:
        """None of its values is read."""
        tensor, name = self._tensor(key), self.stored[key]
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}; its quantization_config says {dtypes[0]}")
        if self.expert is not None and tensor.shape[:1] != (self.experts,):
            raise self.misfit(key, f"{self.experts} experts")
        tensor = tensor if self.expert is None else tensor[self.expert]
        if shape is not None and not same_shape(tensor.shape, shape):
            raise self.misfit(key, shape)
        return tensor

    def misfit(self, key: str, wanted: object) -> ValueError:
        name = self.stored[key]
        return ValueError(
            f"{name} has shape {tuple(self.tensors[name].shape)}; for {self.outputs} outputs and "
            f"{self.inputs} inputs, the config says {wanted}"
        )

    def choose(
        self, schemes: Iterable[Scheme], shapes: Mapping[str, Callable[[Scheme], Shape]]
    ) -> Scheme:
        """The first under which its tensors have their `shapes`."""
        left = list(schemes)
        for key, shape_for in shapes.items():
            tensor = self._tensor(key)
            if not left:
                raise ValueError(
                    f"{self.stored[key]} is {tensor.dtype}, and no quantization_config says how"
                )
            tensor = self.checked(key, None, tensor.dtype)
            if not (fitting := [one for one in left if same_shape(tensor.shape, shape_for(one))]):
                raise self.misfit(key, " or ".join(dict.fromkeys(str(shape_for(s)) for s in left)))
            left = fitting
        return left[0]

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """Its pages count as memory for as long as the result lives."""
        name = self.stored[key]
        if self.expert is not None:
            return self.tensors.read(name, self.expert, 1)[0][rows or ...]
        return self.tensors.read(name, *(rows.start, rows.stop - rows.start) if rows else ())

    def finite(self, key: str, scales: Tensor) -> Tensor:
        if not scales.float().isfinite().all():
            raise ValueError(f"{self.stored[key]} has values that are not finite")
        return scales

    def order(self, key: str, scheme: Scheme) -> Tensor | None:
        """The inputs, sorted by their spans, if `key` lists those and they are not in turn."""
        if key not in self.stored:
            return None
        self.checked(key, (self.inputs,), torch.int32, torch.int64)
        spans = self.read(key).flatten()
        in_turn = torch.arange(self.inputs, dtype=spans.dtype) // (scheme.span or self.inputs)
        if torch.equal(spans, in_turn) or (spans == -1).all():
            return None
        ordered, order = spans.sort(stable=True)
        if not torch.equal(ordered, in_turn):
            raise ValueError(f"{self.stored[key]} does not give each scale {scheme.span} inputs")
        return order

    def cuts(self) -> Iterator[slice]:
        """Of the outputs. Each but the last is whole words of packed ones."""
        count = max(1, REPACKED_VALUES // self.inputs // 32) * 32
        for first in range(0, self.outputs, count):
            yield slice(first, min(self.outputs, first + count))

    def _tensor(self, key: str) -> Tensor:
        if key not in self.stored:
            raise ValueError(f"the checkpoint has no tensor {self.name}.{key}")
        return self.tensors[self.stored[key]]


@dataclass(frozen=True)
class StoredMatrix:
    """Its names and shapes have been checked."""

    name: str
    format: str
    rows: Callable[[], Iterator[Tensor]]  # A few outputs at a time, as a `Piece` has them.
    order: Tensor | None = None  # Of the columns of those.


def rows_of(codes: Tensor, bits: int, order: Tensor | None, **fields: Tensor | None) -> Tensor:
    """From packed codes, and the other fields in their format's order."""
    if order is not None:
        codes = pack_bits(unpack_bits(codes, bits).index_select(1, order), bits)
    rest: Fields = {name: one for name, one in fields.items() if one is not None}
    return joined({"codes": codes, **rest})
