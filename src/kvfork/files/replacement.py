"""Replacing a file, whole or not at all."""

import errno
import os
import re
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self
from uuid import uuid4

_FOLDER = re.compile(r"\.kvfork-[0-9a-f]{32}")
_LOCK = "lock"


def try_lock(file: BinaryIO) -> bool | None:
    """Lock it until it is closed. False if another has it; None if its file system has no locks."""
    from filelock import lock_descriptor

    try:
        return bool(lock_descriptor(file.fileno(), blocking=False))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return None


class Replacement:
    """Write to `path`, `seal` it and `commit` it. Closing drops whatever was not committed.

    The path lies in a hidden folder beside the target, since a library may write further files
    next to it. That folder is locked, so the next writer can tell that a killed one left it.
    """

    def __init__(self, target: Path) -> None:
        self._target = target
        _sweep(target.parent)
        while not self._claim():  # Another writer's sweep came before the lock.
            pass
        self.path = self._folder / "new"

    def seal(self) -> None:
        """The slow part. The file gets the permissions of the old one, or else the usual ones."""
        with self.path.open("rb+") as file:
            os.fsync(file.fileno())
        old = self._target.stat() if self._target.exists() else os.fstat(self._lock.fileno())
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
            with suppress(OSError):
                os.chown(self.path, owner, group)
        self.path.chmod(stat.S_IMODE(old.st_mode))

    def commit(self) -> None:
        self.path.replace(self._target)

    def close(self) -> None:
        self._lock.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _claim(self) -> bool:
        self._folder = self._target.with_name(f".kvfork-{uuid4().hex}")
        self._folder.mkdir(0o700)
        try:
            self._lock = (self._folder / _LOCK).open("ab")
        except FileNotFoundError:
            return False
        if try_lock(self._lock) is not False and (self._folder / _LOCK).exists():
            return True
        self.close()
        return False


def _sweep(parent: Path) -> None:
    for folder in parent.glob(".kvfork-*"):
        if _FOLDER.fullmatch(folder.name) and not folder.is_symlink():
            with suppress(OSError), open(folder / _LOCK, "ab", opener=_unless_link) as lock:
                if try_lock(lock):
                    shutil.rmtree(folder)


def _unless_link(path: str, flags: int) -> int:
    """In a folder that others can write to, a link might lead anywhere."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)
