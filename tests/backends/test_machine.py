"""Limits as Linux shows them, in folders that stand for its root."""

import pytest

from kvfork.backends.machine import cores_among, default_threads, free_memory, usable_cpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Four cores of two hyperthreads: CPUs i and i + 4."""

    def make(files, affinity=range(8)):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(affinity))
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = files | {siblings.format(i): f"{i % 4},{i % 4 + 4}" for i in range(8)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return make


@pytest.mark.parametrize(("affinity", "cores"), [(range(8), 4), ([0, 1, 4, 5], 2), ([0, 1, 2], 3)])
def test_hyperthreads_are_not_cores(machine, affinity, cores):
    assert default_threads(machine({}, affinity)) == cores


def test_nor_are_they_in_an_allotment(machine):
    assert [cores_among(cpus, machine({})) for cpus in (1, 4, 8)] == [1, 2, 4]


@pytest.mark.parametrize("limited", ["", "slurm/", "slurm/job/"])
def test_a_limit_holds_at_any_level_of_cgroups_2(machine, limited):
    files = {"proc/self/cgroup": "0::/slurm/job"}
    for group in ("", "slurm/", "slurm/job/"):
        limits = ("5000", "250000 100000") if group == limited else ("max", "max 100000")
        own = {"memory.max": limits[0], "cpu.max": limits[1], "memory.stat": "anon 1000\nfile 7"}
        files |= {f"sys/fs/cgroup/{group}{name}": text for name, text in own.items()}
    root = machine(files)
    assert (free_memory(root), default_threads(root), cores_among(3, root)) == (4000, 3, 3)


def test_and_of_cgroups_1(machine):
    files = {
        "memory/a/memory.limit_in_bytes": "5000", "memory/a/memory.stat": "total_rss 2000",
        "cpu/a/cpu.cfs_quota_us": "100000", "cpu/a/cpu.cfs_period_us": "50000",
        "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000",
    }  # fmt: skip
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    root = machine(files | {"proc/self/cgroup": "4:memory:/a/b\n3:cpu,cpuacct:/a/b"})
    assert (free_memory(root), usable_cpus(root)) == (3000, 2)
