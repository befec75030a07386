import os

import pytest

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
    assert cpus.cpu_quota(write_tree(tmp_path, {"proc/self/cgroup": cgroup})) == quota


def test_hyperthreads_count_once(tmp_path):
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    write_tree(tmp_path / "sys/devices/system/cpu", siblings)
    assert cpus.physical_cores({0, 1, 4, 5, 6}, tmp_path) == 3


def test_a_system_without_affinity_or_proc(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert 1 <= cpus.allowed_cores() <= os.cpu_count()
    assert cpus.cpu_quota(tmp_path) is None
