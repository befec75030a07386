"""The limits that Linux's control groups put on this process, as in a container."""

from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def cpu_quota(root: Path = ROOT) -> float | None:
    """The tightest limit on this process's cgroup or any above it, in CPUs."""
    limits = []
    for folder in _groups("cpu", root):
        limits.append(_read(folder / "cpu.max").split())
        limits.append([_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    set_limits = (limit for limit in limits if limit and all(map(str.isdigit, limit)))
    return min((int(quota) / int(period) for quota, period in set_limits), default=None)


def available_memory(root: Path = ROOT) -> int:
    """In bytes: the host's, or what the tightest limit leaves if that is less."""
    amounts = [psutil.virtual_memory().available]
    for folder in _groups("memory", root):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # version 1
        ):
            if (limit := _read(folder / limit_file)).isdigit():
                held = int(_read(folder / usage_file) or 0) - _page_cache(folder, prefix)
                amounts.append(max(0, int(limit) - max(0, held)))
    return min(amounts)


def _page_cache(folder: Path, prefix: str) -> int:
    """It counts as used, as a model's download does, but the kernel gives it back on demand."""
    stat = dict(line.split(maxsplit=1) for line in _read(folder / "memory.stat").splitlines())
    return sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it. Some may not be mounted."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # version 2
                yield mount / level
            elif controller in controllers.split(","):
                yield mount / controller / level


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
