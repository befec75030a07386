"""How many threads the workers may use."""

import math
import os
from pathlib import Path

import psutil

MAX_DEFAULT_THREADS = 8  # decode is bound by memory, which a few cores saturate


def threads_per_worker(workers: int, cores: int, quota: float | None) -> int:
    """Threads spin while they wait for each other, so a fraction of a CPU does not earn one."""
    usable = cores if quota is None else min(cores, math.floor(quota))
    return max(1, min(MAX_DEFAULT_THREADS, usable // workers))


def allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return physical_cores(os.sched_getaffinity(0))
    return psutil.cpu_count(logical=False) or 1


def physical_cores(cpus: set[int], root: Path = Path("/")) -> int:
    """Hyperthreads of one core count once."""
    folder = root / "sys/devices/system/cpu"
    return len({_read(folder / f"cpu{n}/topology/thread_siblings_list") or str(n) for n in cpus})


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest limit on this process's cgroup or any above it, in CPUs."""
    mount = root / "sys/fs/cgroup"
    limits = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # version 2
                limits.append(_read(mount / level / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                folder = mount / "cpu" / level
                limits.append([_read(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")])
    set_limits = (limit for limit in limits if limit and all(map(str.isdigit, limit)))
    return min((int(quota) / int(period) for quota, period in set_limits), default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
