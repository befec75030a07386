import os

import psutil
import pytest

from briskgate import cgroups
from briskgate.pool import cpus


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("workers", "cores", "quota", "threads"),
    [
        (1, 2, None, 2),
        (2, 2, None, 1),
        (4, 2, None, 1),
        (1, 64, None, 8),
        (16, 64, None, 4),
        (2, 64, 1.5, 1),
        (1, 64, 0.5, 1),
        (2, 64, 6.0, 3),
        (1, 4, 32.0, 4),
    ],
)
def test_threads_come_from_the_cores_and_the_quota(workers, cores, quota, threads):
    assert cpus.threads_per_worker(workers, cores, quota) == threads


@pytest.mark.parametrize(
    ("cgroup", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "100000 50000"}, 2),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 300, "cpu/cpu.cfs_period_us": 100}, 3),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, None),
    ],
)
def test_the_quota_is_read_from_either_cgroup_version(tmp_path, cgroup, files, quota):
    write_tree(tmp_path / "sys/fs/cgroup", files)
    assert cgroups.cpu_quota(write_tree(tmp_path, {"proc/self/cgroup": cgroup})) == quota


@pytest.mark.parametrize(
    ("cgroup", "files", "available"),
    [
        ("0::/", {"memory.max": 9000, "memory.current": 2000}, 7000),
        ("0::/", {"memory.max": 9000, "memory.current": 9500}, 0),
        (
            "0::/",
            {
                "memory.max": 9000,
                "memory.current": 8000,
                "memory.stat": "anon 1000\nactive_file 3000\ninactive_file 4000",
            },
            8000,
        ),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": 5000}, 5000),
        (
            "4:memory:/docker/1",
            {
                "memory/memory.limit_in_bytes": 9000,
                "memory/memory.usage_in_bytes": 3000,
                "memory/memory.stat": "inactive_file 5\ntotal_inactive_file 1000",
            },
            7000,
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64_000),
        ("0::/", {"memory.max": "max"}, 64_000),
    ],
)
def test_memory_is_what_the_cgroup_leaves(tmp_path, monkeypatch, cgroup, files, available):
    host = psutil.virtual_memory()._replace(available=64_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    write_tree(tmp_path / "sys/fs/cgroup", files)
    assert cgroups.available_memory(write_tree(tmp_path, {"proc/self/cgroup": cgroup})) == available


def test_hyperthreads_count_once(tmp_path):
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    write_tree(tmp_path / "sys/devices/system/cpu", siblings)
    assert cpus.physical_cores({0, 1, 4, 5, 6}, tmp_path) == 3


def test_a_system_without_affinity_or_proc(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert 1 <= cpus.allowed_cores() <= os.cpu_count()
    assert cgroups.cpu_quota(tmp_path) is None
