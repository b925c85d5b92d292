"""The safetensors file itself: its version, its checksum, and writing it whole or not at all."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from kvfork.weights.fingerprint import checksum

FORMAT, FORMAT_VERSION = "kvfork-branches", 1
Arrays = dict[str, NDArray[Any]]


def target_of(path: object) -> Path:
    """Checked first, so that no work is done with nowhere to go."""
    target = _path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    return target


def write_file(target: Path, arrays: Arrays, metadata: Mapping[str, str]) -> None:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), **metadata}
    draft = target.with_name(f".kvfork-{uuid4().hex}")
    try:
        save_file(tensors, draft, header | {"checksum": _checksum(tensors)})
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except SafetensorError as error:
        raise OSError(f"cannot save to {target}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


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
            if (version := metadata["format_version"]) != str(FORMAT_VERSION):
                raise ValueError(
                    f"its format_version is {version!r:.20}, and this kvfork reads "
                    f"{FORMAT_VERSION}: upgrade kvfork"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != metadata["checksum"]:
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


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    sums = [(name, checksum(tensors[name])) for name in sorted(tensors)]
    return sha256(repr(sums).encode()).hexdigest()[:32]
