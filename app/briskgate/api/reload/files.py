"""Whether a file has changed, and whether it is whole."""

import fcntl
import os
import signal
import sys
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal, NamedTuple

CLOCK_TICK_NS = 10_000_000  # by which a file's times may lag the clock
Cut = Literal["within a line", "after a line"]


class Stamp(NamedTuple):
    inode: int
    size: int
    changed_ns: int
    has_writer: bool


def stamp(file: Path) -> Stamp | None:
    """None if it cannot be read."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        found = os.fstat(descriptor)
        return Stamp(found.st_ino, found.st_size, found.st_ctime_ns, _has_writer(descriptor))
    finally:
        os.close(descriptor)


def stamp_as_of(file: Path, read_at_ns: int) -> Stamp | None:
    """For a file that was read before it was stamped. None if it has changed since."""
    found = stamp(file)
    return found if found and found.changed_ns < read_at_ns - CLOCK_TICK_NS else None


def find_cut(before: str, now: str) -> Cut | None:
    """Where the text ends, if it has lost the end that it had before.

    YAML that is cut short is most often still valid, so only the earlier text can show the loss.
    """
    if now.rstrip().endswith("}") and now.lstrip().startswith("{"):  # JSON closes what it opens
        return None
    lines = before.splitlines()
    has_lost_its_newline = before.endswith("\n") and not now.endswith("\n")
    changes = SequenceMatcher(None, lines, now.splitlines()).get_opcodes()
    for change, start, end, _, _ in changes[-1:]:
        if change in ("replace", "insert") and (has_lost_its_newline or before.startswith(now)):
            return "within a line"
        if change == "delete" and any(line.strip()[:1] not in "#" for line in lines[start:end]):
            return "after a line"
    return None


def _has_writer(descriptor: int) -> bool:
    """Linux refuses a read lease on a file that is open for writing. Only the owner may ask."""
    if sys.platform != "linux":
        return False
    try:
        # A writer that comes during the lease sends a signal, and the usual SIGIO would kill.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return _is_on_a_local_disk(descriptor)
    except OSError:
        pass
    return False


def _is_on_a_local_disk(descriptor: int) -> bool:
    """NFS and SMB refuse a lease in the same words when their server has not granted them one."""
    device = os.fstat(descriptor).st_dev
    for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return not mount.partition(" - ")[2].startswith(("nfs", "cifs", "smb"))
    return True
