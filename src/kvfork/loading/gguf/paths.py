"""Which files a model's name means: a path, "owner/repo:TYPE", and the parts of a split file."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Files beside a model that are none themselves.
_NO_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """By its ending, or else by its first bytes: some programs keep them under other names."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() != ".gguf":
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return on_hub(name) is not None or (path.suffix.lower() == ".gguf" and not path.is_dir())


def on_hub(name: str) -> tuple[str, str] | None:
    """The repository, and the type or file name after the colon."""
    match = _ON_HUB.fullmatch(name)
    return (match[1], match[2]) if match and not Path(name).exists() else None


def parts(name: str) -> list[str]:
    """The names of all the parts, given that of any."""
    if not (match := _PART.search(name)):
        return [name]
    count = match[2]
    return [_PART.sub(f"-{at + 1:05}-of-{count}", name) for at in range(max(1, int(count)))]


def models_among(files: Iterable[str]) -> list[str]:
    """The first part of each."""
    found = (name for name in files if name.lower().endswith(".gguf"))
    return sorted({parts(name)[0] for name in found if not _NO_MODEL.search(Path(name).name)})


def choose(files: Iterable[str], wanted: str, repository: str) -> list[str]:
    """The parts of the one file whose name ends in that type, or is that name."""
    models = models_among(files)
    ending = re.compile(rf"(?:^|[-._/]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
    found = [name for name in models if parts(wanted)[0] in (name, PurePosixPath(name).name)]
    found = found or [name for name in models if ending.search(_PART.sub("", name))]
    if len(found) == 1:
        return parts(found[0])
    if found:
        raise ValueError(
            f"{repository} has several files of {wanted}: name one after the colon, of "
            + ", ".join(found)
        )
    raise ValueError(
        f"{repository} has no GGUF file of {wanted}; it has {', '.join(models) or 'none at all'}"
    )
