"""The `gguf` package's reader, made quick on long lists and wary of what a header claims.

As it comes, it makes several arrays for each token, and it trusts every count and offset.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from gguf.gguf_reader import GGUFReader, ReaderField
from numpy.typing import DTypeLike, NDArray

from kvfork.models.formats import GGUF_FORMATS
from kvfork.models.spec import Shape

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
TYPES = (*FLOAT_TYPES, *GGUF_FORMATS)
# Each is several times the most in any published file.
MAX_HEADER_BYTES = 64 << 20
MAX_SETTINGS = 4096
MAX_TENSORS = 16_384
MAX_ITEMS = 1 << 21
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    shape: Shape  # The outermost axis first, as in NumPy.
    type: str
    nbytes: int

    def read(self, first: int = 0, count: int | None = None) -> NDArray[np.uint8]:
        """The bytes of some entries of axis 0, a row each. A mapping would count as memory."""
        size = self.nbytes // self.shape[0]
        data = np.empty((min(count or self.shape[0], self.shape[0] - first), size), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + first * size)
            if file.readinto(data.data) != data.nbytes:
                raise ValueError(f"{self.path} was cut off while it was being read")
        return data


@dataclass(frozen=True)
class StoredList:
    """It is decoded only if it is wanted."""

    type: GGUFValueType
    count: int
    data: bytes

    def items(self) -> list[Any]:
        if self.type != GGUFValueType.STRING:
            return list(np.frombuffer(self.data, GGUFReader.gguf_scalar_to_np[self.type]).tolist())
        data, end, found = self.data, 0, []
        for _ in range(self.count):
            start = end + 8
            end = start + _LENGTH.unpack_from(data, end)[0]
            found.append(data[start:end].decode(errors="replace"))
        return found


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """One file's settings and tensors."""
    if not path.is_file():
        raise ValueError("there is no such file")
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"version "):
        raise ValueError("it is a Git LFS pointer: fetch the file itself with `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise ValueError(f"it is no GGUF file, since it starts with {start[:4]!r}")
    if start[4:6] == b"\0\0":
        raise ValueError("it is big-endian or damaged")
    try:
        reader = _Reader(path)
    except KeyError as error:  # At a setting that comes twice.
        raise ValueError(error.args[0]) from None
    own = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return {name: _value(field) for name, field in own.items()}, reader.stored


def _value(field: ReaderField) -> Any:
    if field.types[0] != GGUFValueType.ARRAY:
        return field.contents()
    return StoredList(field.types[1], int(field.parts[-2][0]), field.parts[-1].tobytes())


class _Reader(GGUFReader):
    def __init__(self, path: Path) -> None:
        self.stored: dict[str, StoredTensor] = {}
        self._path = path
        super().__init__(path)

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        self._check_end(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(
                f"it is cut off or damaged: its header goes past its {len(self.data):,} bytes"
            )
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it is damaged: its header takes over {MAX_HEADER_BYTES >> 20} MiB")

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(MAX_SETTINGS, count, "settings"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(MAX_TENSORS, count, "tensors"))

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        head = [self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)]
        kind, start = GGUFValueType(int(head[0][0])), orig_offs + 12
        count, end = _at_most(MAX_ITEMS, head[1][0], "items in a list"), start
        if kind == GGUFValueType.STRING:
            data, last = self.data.data, min(len(self.data), MAX_HEADER_BYTES) - 8
            for _ in range(count):
                if end > last:
                    self._check_end(end + 8)
                end += 8 + _LENGTH.unpack_from(data, end)[0]
        elif kind == GGUFValueType.ARRAY:
            raise ValueError("it has a list of lists, which no model uses")
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        items = self._get(start, np.uint8, end - start)
        return end - orig_offs, [*head, items], [2], [GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """They must fill the file, end to end, so that a wrong type or shape shows."""
        start, alignment = int(start_offs), int(self.alignment)
        end, before = start, "the header"
        for field in sorted(fields, key=lambda field: int(field.parts[-1][0])):
            tensor = _describe(self._path, field, start)
            if self.stored.setdefault(field.name, tensor) is not tensor:
                raise ValueError(f"it has two tensors named {field.name}")
            if tensor.offset != end + -end % alignment:
                raise ValueError(
                    f"it is damaged: {before} ends at byte {end:,}, but the next tensor, "
                    f"{field.name}, starts at {tensor.offset:,}"
                )
            end, before = tensor.offset + tensor.nbytes, f"{field.name} in {tensor.type}"
        if fields and end > len(self.data):
            cut = (n for n, one in self.stored.items() if one.offset + one.nbytes > len(self.data))
            raise ValueError(
                f"it is cut off: its tensors need {end:,} bytes, and it has {len(self.data):,}, "
                f"which end in {next(cut)}"
            )
        if fields and len(self.data) - end >= alignment:
            raise ValueError(
                f"it is damaged: the last tensor, {before}, ends at byte {end:,} of "
                f"{len(self.data):,}"
            )


def _at_most(most: int, count: int, what: str) -> int:
    if count > most:
        raise ValueError(f"it is damaged: it claims {int(count):,} {what}")
    return int(count)


def _describe(path: Path, field: ReaderField, start: int) -> StoredTensor:
    *_, sizes, (number,), (offset,) = field.parts
    if not 1 <= len(sizes) <= 4 or not sizes.all():
        raise ValueError(f"it is damaged: {field.name} has {len(sizes)} axes, or an empty one")
    try:
        kind = GGMLQuantizationType(int(number)).name
    except ValueError:
        kind = f"number {number}"
    if kind not in TYPES:
        raise ValueError(
            f"{field.name} has the type {kind}, which is not supported: use a Q4_K_M, Q5_K_M, "
            f"Q6_K or Q8_0 file. kvfork reads {', '.join(TYPES)}"
        )
    shape = tuple(sizes.tolist()[::-1])
    values, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    if shape[-1] % values:
        raise ValueError(f"it is damaged: {field.name} has rows of {shape[-1]} values in {kind}")
    return StoredTensor(path, start + int(offset), shape, kind, math.prod(shape) // values * size)
