"""Quantised matrices on a device. Like a tensor, each has a shape, and an index picks an expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvfork.models.formats import Format
from kvfork.models.packing.fields import Fields, dequantised, dtype_of, table_of
from kvfork.models.packing.rows import fields_of
from kvfork.models.spec import Shape, Weight

# At a time, since each takes several float32s meanwhile. A GPU pays more for each operator.
CPU_VALUES, GPU_VALUES = 1 << 20, 1 << 24


@dataclass(frozen=True, eq=False)
class Packed:
    format: Format
    fields: Fields  # Each is contiguous: [output, number], or [expert, output, number].
    inputs: int
    dtype: torch.dtype  # Of its products.
    table: Tensor | None  # See `table_of`.
    # Which input each column is, in float32: [input], or [expert, input].
    order: Tensor | None = None

    @classmethod
    def empty(
        cls, form: Format, shape: Shape, dtype: torch.dtype, device: torch.device
    ) -> "Packed":
        *rows, inputs = shape
        fields = {
            name: torch.empty((*rows, one.bytes(inputs)), dtype=torch.uint8, device=device).view(
                dtype_of(one)
            )
            for name, one in form.fields.items()
        }
        table = table_of(form)
        return cls(form, fields, inputs, dtype, None if table is None else table.to(device))

    @property
    def shape(self) -> Shape:
        return (*self.fields["codes"].shape[:-1], self.inputs)

    @property
    def device(self) -> torch.device:
        return self.fields["codes"].device

    @property
    def rows_at_a_time(self) -> int:
        return max(1, (CPU_VALUES if self.device.type == "cpu" else GPU_VALUES) // self.inputs)

    def __getitem__(self, expert: int) -> "Packed":
        fields = {name: one[expert] for name, one in self.fields.items()}
        return replace(
            self, fields=fields, order=None if self.order is None else self.order[expert]
        )

    def outputs(self, some: slice | Tensor) -> "Packed":
        return replace(self, fields={name: one[..., some, :] for name, one in self.fields.items()})

    def floats(self) -> Tensor:
        """In float32, with the inputs in their stored order."""
        return dequantised(self.fields, self.format, self.inputs, self.table)

    def in_parts(self) -> Iterator[Tensor]:
        """Its `floats`, a few outputs at a time."""
        for first in range(0, self.shape[-2], self.rows_at_a_time):
            yield self.outputs(slice(first, first + self.rows_at_a_time)).floats()

    def fill(self, weight: Weight, first: int, tensor: Tensor) -> None:
        """Along axis 0. Floats are quantised on the device."""
        if tensor.ndim == 3:
            for expert, matrix in enumerate(tensor, first):
                self[expert].fill(weight, 0, matrix)
            return
        for rows in tensor.split(self.rows_at_a_time):
            for name, values in fields_of(rows.to(self.device), weight).items():
                self.fields[name][first : first + len(rows)].copy_(values)
            first += len(rows)


@dataclass(frozen=True, eq=False)
class Joined:
    """Matrices of one product that differ in their format or order, with their outputs in turn."""

    parts: tuple[Tensor | Packed, ...]

    @property
    def shape(self) -> Shape:
        *experts, _, inputs = self.parts[0].shape
        return (*experts, sum(part.shape[-2] for part in self.parts), inputs)

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def __getitem__(self, expert: int) -> "Joined":
        return Joined(tuple(part[expert] for part in self.parts))


Matrix = Tensor | Packed | Joined


def tensors_of(matrix: Matrix) -> list[Tensor]:
    if isinstance(matrix, Joined):
        return [tensor for part in matrix.parts for tensor in tensors_of(part)]
    return list(matrix.fields.values()) if isinstance(matrix, Packed) else [matrix]
