"""Notes beside derived files, which say what each was made from and so whether it still serves."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from briskgate.hashing import PACKAGE, package_digest

SUFFIX = ".origin"


class Origin(NamedTuple):
    files: Iterable[Path]  # it no longer serves once one of these has changed or gone
    code: Iterable[Path] = ()  # of this package; likewise


class _Note(msgspec.Struct):
    files: dict[str, tuple[int, int]]  # the size and time of each
    code: list[str]
    code_digest: str


def note_use(path: Path, origin: Origin) -> None:
    """The note's own time is that of the last use. A read-only folder keeps its old note."""
    code = [str(each.relative_to(PACKAGE)) for each in origin.code]
    with contextlib.suppress(OSError):
        files = {str(file.absolute()): _stamp(file) for file in origin.files}
        path.with_suffix(SUFFIX).write_bytes(
            msgspec.json.encode(_Note(files, code, package_digest(*code)))
        )


def why_stale(path: Path) -> str | None:
    try:
        note = msgspec.json.decode(path.with_suffix(SUFFIX).read_bytes(), type=_Note)
        is_current = package_digest(*note.code) == note.code_digest
    except (OSError, ValueError):
        is_current = False
    if not is_current:
        return "another version made it"
    for file, stamp in note.files.items():
        try:
            if _stamp(Path(file)) != stamp:
                return f"{file} has changed"
        except FileNotFoundError:
            return f"{file} is gone"
        except OSError:  # this user cannot tell
            continue
    return None


def _stamp(file: Path) -> tuple[int, int]:
    found = file.stat()
    return found.st_size, int(found.st_mtime)  # an image's layers keep only whole seconds
