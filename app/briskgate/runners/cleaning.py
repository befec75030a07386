"""Finds the derived files that no longer serve, and removes them."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from briskgate.runners.derived import remove
from briskgate.runners.origins import SUFFIX, why_stale

KINDS = {
    "derived": "Merged models and tokenizers",  # first, since others are made from these
    "weights": "Packed weights",
    "kernels": "Compiled kernels",
    "digests": "Digests",
}
OURS = re.compile(r"[0-9a-f]{32}(-\d+)?(\.(packed|sha256|base|partial))?")


def find_stale(folder: Path, unused_seconds: float) -> Iterator[tuple[Path, str]]:
    """Each with the reason. Nothing is touched whose name Briskgate would not have given."""
    for path in sorted(folder.glob("*")):
        if not OURS.fullmatch(path.name):
            continue
        if path.suffix == ".partial":
            yield path, "it was left half-made"
        elif reason := why_stale(path):
            yield path, reason
        elif (idle := time.time() - path.with_suffix(SUFFIX).stat().st_mtime) > unused_seconds:
            yield path, f"it was last loaded {idle / 86400:.0f} days ago"


def remove_unless_being_made(path: Path) -> bool:
    """A worker that has mapped the file keeps it. The lock stays, as another may wait on it."""
    try:
        with FileLock(path.with_suffix(".lock"), timeout=0):
            remove(path)
            if path.suffix != ".partial":
                remove(path.with_suffix(SUFFIX))
    except Timeout:
        return False
    return True


def size_of(path: Path) -> int:
    """Links are not followed."""
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")) if each.is_file())
