"""The safetensors file itself: its version and its checksum."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from xxhash import xxh3_128

from kvfork.loading.weights.fingerprint import checksum_v1, digest_v1, row_sums, rows_of

FORMAT, FORMAT_VERSION = "kvfork-branches", 2
Arrays = dict[str, NDArray[Any]]


def target_of(path: object) -> Path:
    """Checked first, so that no work is done with nowhere to go."""
    target = _path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    return target


def write_file(path: Path, arrays: Arrays, metadata: Mapping[str, str]) -> None:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), **metadata}
    try:
        save_file(tensors, path, header | {"checksum": _checksum(tensors, header)})
    except SafetensorError as error:
        raise OSError(f"cannot save: {error}") from None


@contextmanager
def read_file(path: object) -> Iterator[tuple[Arrays, dict[str, str]]]:
    """Whatever is found wrong with its contents becomes a ValueError that names it."""
    if not (source := _path(path)).is_file():
        raise FileNotFoundError(f"no such file: {path}")
    try:
        with safe_open(source, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it is no file of branches")
            if (version := metadata["format_version"]) not in ("1", str(FORMAT_VERSION)):
                raise ValueError(
                    f"its format_version is {version!r:.20}, and this kvfork reads up to "
                    f"{FORMAT_VERSION}: upgrade kvfork"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors, metadata) != metadata["checksum"]:
            raise ValueError("it is damaged: its checksum does not match")
        yield {name: tensor.numpy() for name, tensor in tensors.items()}, metadata
    except SafetensorError as error:
        raise ValueError(
            f"cannot load {path}: it is cut off, or no safetensors file ({error})"
        ) from None
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: it is damaged ({error!r:.200})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    return Path(path).expanduser()


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    """Of all else that the file says."""
    if metadata["format_version"] == "1":
        return digest_v1({name: checksum_v1(row_sums(rows_of(t))) for name, t in tensors.items()})
    names = sorted(tensors)
    said = sorted(item for item in metadata.items() if item[0] != "checksum")
    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in names]
    checksum = xxh3_128(json.dumps([said, layout]).encode())
    for name in names:
        checksum.update(rows_of(tensors[name]).reshape(-1).data)
    return checksum.hexdigest()
