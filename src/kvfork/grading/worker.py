"""Calls into another process, which is killed when one takes too long.

No signal handler can do that in this process: a huge power is one call into C.
"""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

_START_SECONDS = 120  # For its imports, which are no part of a call's time.


class Worker:
    """Runs `python -m module arguments`, which calls `serve`. Any thread may call it."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def start(self) -> None:
        """Now, and not at the first call, so that one which cannot start says so."""
        with self._lock:
            self._started()

    def call(self, seconds: float, name: str, *arguments: str) -> Any:
        """Raises TimeoutError, ChildProcessError if it died, or ValueError if the call raised."""
        with self._lock:
            child, self._child = self._started(), None
            try:
                reply = child.ask([name, *arguments], seconds)
            except BaseException:  # After Ctrl-C too, or the next call would get this one's reply.
                child.end()
                raise
            self._child = child
        return _value(reply)

    def _started(self) -> "_Child":
        if not (self._child and self._child.is_usable()):
            child = _Child(self._command)
            try:
                _value(child.reply(_START_SECONDS))
            except (OSError, ValueError) as error:
                child.end()
                raise ValueError(f"cannot compare answers: {error}") from None
            self._child = child
        return self._child


class _Child:
    def __init__(self, command: list[str]) -> None:
        theirs, lifeline = os.pipe()
        self._owner = os.getpid()
        try:
            self._process = subprocess.Popen(
                [*command, str(theirs)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[theirs],
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        except BaseException:
            os.close(lifeline)
            raise
        finally:
            os.close(theirs)
        self.end = weakref.finalize(self, _end, self._process, lifeline, self._owner)

    def is_usable(self) -> bool:
        """A fork of this process needs a worker of its own."""
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, request: list[str], seconds: float) -> dict[str, Any]:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # Then there is no reply, which says so.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return self.reply(seconds)

    def reply(self, seconds: float) -> dict[str, Any]:
        assert self._process.stdout
        replies = select.poll()
        replies.register(self._process.stdout, select.POLLIN)
        if not replies.poll(min(seconds, 1e6) * 1000):
            raise TimeoutError(f"its process gave no reply in {seconds:g} s")
        if not (line := self._process.stdout.readline()):
            raise ChildProcessError("its process died")
        return dict(json.loads(line))


def _value(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise ValueError(reply["error"])
    return reply["value"]


def _end(process: "subprocess.Popen[bytes]", lifeline: int, owner: int) -> None:
    if os.getpid() == owner and process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # With whatever a user's function started.
        process.wait()
    os.close(lifeline)
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()


def serve(load: Callable[..., Mapping[str, Callable[..., object]]]) -> None:
    """The worker's side. `load` takes its arguments, and gives its functions by name."""
    *arguments, lifeline = sys.argv[1:]
    _die_with_parent(int(lifeline))
    # A function that prints or reads must not touch the conversation.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    functions: dict[str, Callable[..., object]] = {}

    def answer(function: Callable[..., object], *given: str) -> None:
        try:
            reply = {"value": function(*given)}
        except (Exception, SystemExit) as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        sys.stdout.flush()
        print(json.dumps(reply), file=replies, flush=True)

    answer(lambda: functions.update(load(*arguments)))
    for name, *given in map(json.loads, requests):
        answer(functions[name], *given)


def _die_with_parent(lifeline: int) -> None:
    """However the parent ends, its end of this pipe closes, and Linux sends a fatal SIGIO.

    PR_SET_PDEATHSIG would fire as soon as the thread that started the worker ended.
    """
    import fcntl

    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        sys.exit()  # It had closed already.
