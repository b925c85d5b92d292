"""The bar that a call of several prompts shows on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from kvfork.engine.call import Call


@contextmanager
def progress_bar(call: Call, wanted: bool) -> Iterator[Callable[[], object]]:
    """Gives a function that brings the bar up to date."""
    if not (wanted and len(call.jobs) > 1 and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Bar.set_lock(threading.RLock())  # Ctrl-C can leave a bar's lock held, so each has its own.
    with Bar(total=len(call.jobs), unit="prompt", leave=False) as bar:
        yield lambda: bar.update(len(call.ended) - bar.n)
