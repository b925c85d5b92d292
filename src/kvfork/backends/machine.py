"""What this process may use of the machine."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")
# A group's limit and its use, under cgroups 2 and 1.
_MEMORY_FILES = [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")]
_QUOTA_FILES = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


def default_threads(root: Path = ROOT) -> int:
    """Physical cores, within the CPU affinity and the quota of every cgroup above the process."""
    try:
        folder = root / "sys/devices/system/cpu"
        siblings = (folder / f"cpu{cpu}/topology/thread_siblings_list" for cpu in _affinity())
        cores = len({file.read_text() for file in siblings})
    except OSError:  # Not Linux.
        cores = psutil.cpu_count(logical=False) or len(_affinity())
    return min(cores, usable_cpus(root))


def usable_cpus(root: Path = ROOT) -> int:
    """Hyperthreads count, as they do for Ray."""
    cpus = len(_affinity())
    for group in _groups(root, "cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # No such file, or a limit of "max".
                words = " ".join((group / name).read_text() for name in names).split()
                quota, period = map(int, words)
                cpus = min(cpus, math.ceil(quota / period)) if quota > 0 else cpus
    return cpus


def cores_among(cpus: int, root: Path = ROOT) -> int:
    """The physical cores of a share of `usable_cpus`."""
    return max(1, cpus * default_threads(root) // usable_cpus(root))


def free_memory(root: Path = ROOT) -> int:
    free = psutil.virtual_memory().available
    for group in _groups(root, "memory"):
        for name, field in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit = int((group / name).read_text())
                words = (group / "memory.stat").read_text().split()
                free = min(free, limit - int(words[words.index(field) + 1]))
    return max(free, 0)


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of its cgroup and of all above it. In a container, only the top may be there."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (top / one for one in (own, *own.parents))
