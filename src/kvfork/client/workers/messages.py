"""What a worker tells its client. The other way go commands: functions of a `Worker`."""

import pickle
from collections.abc import Sequence
from traceback import format_tb
from typing import Any, NamedTuple

from kvfork.engine.adapters import LoadedAdapter
from kvfork.outputs import Delta
from kvfork.sampling.metadata import Measures


class WorkerLostError(OSError):
    """A worker has died, or cannot be reached."""


class Status(NamedTuple):
    """Of the model in a worker. All that serve have the same."""

    version: int
    paused: bool
    digest: str
    loras: dict[str, LoadedAdapter]
    altered: bool  # As in `Resident`.

    def same_weights(self, other: "Status") -> bool:
        loras = [{name: lora.digest for name, lora in one.loras.items()} for one in (self, other)]
        return self.digest == other.digest and loras[0] == loras[1]


class Opened(NamedTuple):
    facts: bytes  # Pickled, since each has a tokenizer, and the client needs only one.
    num_blocks: int
    backend: str
    arithmetic: str
    status: Status
    warnings: list[str]  # That it logged as it loaded.


class Counts(NamedTuple):
    """As in `Request`."""

    cached_tokens: int
    tokens_drafted: int
    tokens_accepted: int


class Progress(NamedTuple):
    """Of a task, up to the end of a step. Its jobs are known by their positions in it."""

    task: int
    answered: list[tuple[int, Counts]]
    deltas: list[tuple[int, Delta, Sequence[Measures]]]
    ended: list[tuple[int, Counts, Any]]  # With its report.
    error: Exception | None


class Answer(NamedTuple):
    question: int
    value: Any  # An exception, if it raised one.


class Invocation(NamedTuple):
    """Of a function that the client has lent to a task."""

    task: int
    function: int
    arguments: tuple[Any, ...]
    number: int


Message = Progress | Answer | Invocation


def portable(error: BaseException) -> Exception:
    """The error itself, if it would arrive whole. A fault says where it was raised."""
    if not (isinstance(error, ValueError | TypeError) or hasattr(error, "__notes__")):
        error.add_note("In a worker:\n" + "".join(format_tb(error.__traceback__)).rstrip())
    try:
        if isinstance(error, Exception) and str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    except Exception:  # A class may raise anything as it is rebuilt.
        pass
    return RuntimeError(f"{type(error).__name__}: {error}")
