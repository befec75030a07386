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


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
