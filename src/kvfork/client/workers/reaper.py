"""A process that ends others once its parent has gone, however that went.

Ray's servers and workers die with their parent. Its two agents outlive it by a minute or more.
"""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


def watch(processes: Iterable[psutil.Process]) -> "subprocess.Popen[bytes]":
    """They are killed when its input closes. It is out of reach of the terminal's signals."""
    command = [sys.executable, "-P", __file__, *(str(one.pid) for one in processes)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _reap(pids: list[str]) -> None:
    processes = []
    for pid in pids:  # Now, since an id may later be another's.
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.readline()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _reap(sys.argv[1:])
