"""`model.safetensors`, or its shards."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors import safe_open

from kvfork.loading.weights.mapped import Format, TensorFile


def _mapper(path: Path) -> Callable[[], TensorFile]:
    return partial(safe_open, path, "pt")


SAFETENSORS = Format("model.safetensors", _mapper)
