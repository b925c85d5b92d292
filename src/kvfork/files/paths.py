"""Names of models that may be paths."""

import os
from pathlib import Path


def absolute(source: str | os.PathLike[str]) -> str:
    """What names the same model in any directory. A hub id stays as it is."""
    if not (path := Path(source).expanduser()).exists():
        return os.fspath(source)
    # A file keeps its name, which finds its other parts, even if it is a link.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
