"""What this process may use of the machine."""

from pathlib import Path

import psutil
from joblib import cpu_count

# A container's limit and use, under cgroups 2 and 1.
_MEMORY_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]


def default_threads() -> int:
    """Physical cores, within the CPU affinity and the container's quota."""
    return int(cpu_count(only_physical_cores=True))


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    free = psutil.virtual_memory().available
    for limit_file, stat_file, field in _MEMORY_FILES:
        try:
            limit = int((cgroup / limit_file).read_text())
            words = (cgroup / stat_file).read_text().split()
            free = min(free, limit - int(words[words.index(field) + 1]))
        except (OSError, ValueError):  # No such group, or a limit of "max".
            continue
    return max(free, 0)
