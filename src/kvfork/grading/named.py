"""The worker that runs a user's function, named as `module:function` or `file.py:function`."""

import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from kvfork.arguments.names import suggestion
from kvfork.grading.worker import serve


def load(source: str, name: str) -> dict[str, Callable[..., object]]:
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).parent))
        names = runpy.run_path(source)
    else:
        sys.path.insert(0, str(Path.cwd()))
        names = vars(import_module(source))
    if not callable(function := names.get(name)):
        raise AttributeError(f"{source} has no function {name!r}{suggestion(name, names)}")

    def same(reference: str, answer: str) -> bool:
        # A score of 0.1, or the None of a forgotten `return`, must not pass for a verdict.
        if (verdict := function(reference, answer)) not in (True, False):
            raise TypeError(f"it must return True or False, not {verdict!r:.100}")
        return bool(verdict)

    return {"same": same}


if __name__ == "__main__":
    serve(load)
