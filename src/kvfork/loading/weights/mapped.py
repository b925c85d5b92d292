"""Tensors that stay in their files, and are read a piece at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from kvfork.loading.weights.repository import reading

# A page that has been read counts as the process's memory for as long as it stays mapped.
MAPPED_BYTES = 16 << 20
PIECE_BYTES = 8 << 20


class TensorFile(Protocol):
    """One mapping of a file. It lasts as long as this, or any tensor from it."""

    def keys(self) -> Iterable[str]: ...

    def get_tensor(self, name: str, /) -> Tensor: ...


@dataclass(frozen=True)
class Format:
    file: str  # The usual name of the one file. Shards are listed in this plus `.index.json`.
    mapper: Callable[[Path], Callable[[], TensorFile]]  # What it gives maps that file anew.


class MappedTensors(Mapping[str, Tensor]):
    """Looking a tensor up reads none of its values."""

    def __init__(self, kind: Format, paths: Iterable[Path]) -> None:
        self._mappers = {path: kind.mapper(path) for path in paths}
        self._files: dict[Path, TensorFile] = {}
        self._bytes_read = 0
        self._paths = {name: path for path in self._mappers for name in self._file(path).keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        path = self._paths[name]
        file = self._file(path)
        with reading(path):
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, name: str, first: int = 0, count: int | None = None) -> Tensor:
        """Some rows whose values will be used. The pages of earlier ones are let go."""
        if self._bytes_read >= MAPPED_BYTES:
            self._files.clear()
            self._bytes_read = 0
        rows = self[name][first:][:count] if first or count else self[name]
        self._bytes_read += rows.nbytes
        return rows

    def cuts(self, name: str) -> Iterator[tuple[int, int]]:
        """The first row and the count of each piece."""
        rows, count = len(self[name]), max(1, PIECE_BYTES // self[name][0].nbytes)
        return ((first, count) for first in range(0, rows, count))

    def _file(self, path: Path) -> TensorFile:
        if path not in self._files:
            with reading(path):
                self._files[path] = self._mappers[path]()
        return self._files[path]
