"""Giving the memory of tensors back, while their views and their shapes stay."""

from collections.abc import Iterable

from torch import Tensor, UntypedStorage


class Storages:
    def __init__(self) -> None:
        self.releases = 0  # After each, the tensors have other addresses.
        self._released: list[tuple[UntypedStorage, int]] = []

    def release(self, tensors: Iterable[Tensor]) -> None:
        self.releases += 1
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if size := storage.nbytes():
                self._released.append((storage, size))
                storage.resize_(0)

    def restore(self) -> None:
        """They then hold anything."""
        while self._released:
            storage, size = self._released[-1]
            storage.resize_(size)
            self._released.pop()
