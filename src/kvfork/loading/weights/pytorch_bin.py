"""`pytorch_model.bin`, or its shards. They are pickles, of which only tensors are accepted."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from torch import Tensor

from kvfork.loading.weights.mapped import Format, TensorFile


class _File(dict[str, Tensor]):
    def __init__(self, path: Path, *, mmap: bool) -> None:
        try:
            super().__init__(torch.load(path, map_location="cpu", weights_only=True, mmap=mmap))
        except UnpicklingError as error:  # PyTorch's message advises running the file's code.
            raise ValueError("it is damaged, or has objects that are not tensors") from error

    def get_tensor(self, name: str, /) -> Tensor:
        return self[name]


def _mapper(path: Path) -> Callable[[], TensorFile]:
    if is_zipfile(path):
        return partial(_File, path, mmap=True)
    return cache(partial(_File, path, mmap=False))  # From before PyTorch 1.6: read whole, once.


PYTORCH_BIN = Format("pytorch_model.bin", _mapper)
