"""`model.safetensors`, or its shards."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from kvfork.loading.weights.mapped import Format, TensorFile

_MAX_HEADER_BYTES = 100_000_000  # The library's limit.


def _open(path: Path) -> TensorFile:
    try:
        file: TensorFile = safe_open(path, "pt")
    except SafetensorError as error:
        if name := _first_cut(path):
            raise ValueError(f"it is cut off, from the tensor {name[:200]} on") from error
        raise
    return file


def _first_cut(path: Path) -> str | None:
    """The library names no tensor."""
    with suppress(Exception), path.open("rb") as file:  # Its own error then says more.
        header = json.loads(
            file.read(min(_MAX_HEADER_BYTES, int.from_bytes(file.read(8), "little")))
        )
        header.pop("__metadata__", None)
        size = path.stat().st_size - file.tell()
        ends: dict[str, int] = {name: one["data_offsets"][1] for name, one in header.items()}
        return min((name for name in ends if ends[name] > size), key=ends.__getitem__)
    return None


def _mapper(path: Path) -> Callable[[], TensorFile]:
    return partial(_open, path)


SAFETENSORS = Format("model.safetensors", _mapper)
