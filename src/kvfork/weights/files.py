"""Finding a model's files, in a folder or on the Hugging Face Hub, and failing to read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError


def fetch(name: str, patterns: list[str]) -> Path:
    """The folder itself, or one with the files of a hub id that match."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except HFValidationError:
        raise ValueError(f"model {name!r} is neither a folder nor a hub id") from None
    except Exception as error:  # The hub's client has errors of several families.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"model {name!r} is not a folder, and the hub did not serve it: {cause}"
        ) from error


@contextmanager
def reading(what: Path | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Parsers raise anything at a damaged file.
        raise ValueError(f"cannot read {what}: {error}") from error
