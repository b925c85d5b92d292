"""The folders that a client may name: those under `--weights-dir`, with all that they lead to."""

from collections.abc import Iterator
from pathlib import Path

from kvfork.frontends.openai.errors import ApiError
from kvfork.loading.sources.updates import Folder
from kvfork.loading.weights.repository import CONFIG, read_json


def folder_under(weights_dir: str | None, given: str, param: str) -> Folder:
    """A relative path starts at `weights_dir`. No answer tells what exists outside it."""
    if weights_dir is None:
        message = f"{param}: this server reads no path, since it was started without --weights-dir"
        raise ApiError(403, message, param, "permission_denied")
    root = Path(weights_dir).expanduser().resolve()

    def inside(path: Path, what: str) -> Path:
        if not (real := path.resolve()).is_relative_to(root):
            message = f"{param}: {what} leads out of --weights-dir"
            raise ApiError(403, message, param, "permission_denied")
        return real

    try:
        folder = inside(root / given, repr(given))
        if not folder.is_dir():
            raise ValueError(f"there is no folder {given!r} under --weights-dir")
        for name in _reachable(folder):
            file = inside(folder / name, f"its file {name!r}")
            if file.exists() and not (file.is_file() or file.is_dir()):  # A pipe would never end.
                raise ValueError(f"{name!r} is not a plain file")
    except (OSError, RuntimeError, ValueError) as error:  # The second is for a loop of links.
        raise ApiError(400, f"{param}: {error}", param) from None
    return Folder(folder)


def _reachable(folder: Path) -> Iterator[str]:
    """Its files, and those that they name. Each is yielded, and so checked, before it is read."""
    names = sorted(path.name for path in folder.iterdir())
    yield from names
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if named := config.get("transformers_weights"):
        names.append(str(named))
        yield str(named)
    if config.get("configuration_files"):
        raise ValueError(f"its {CONFIG} stands for others, in configuration_files")
    for name in names:
        if name.endswith(".index.json") and (folder / name).is_file():
            shards = read_json(folder / name).get("weight_map")
            if not isinstance(shards, dict):
                raise ValueError(f"{name} has no weight_map")
            yield from set(map(str, shards.values()))
