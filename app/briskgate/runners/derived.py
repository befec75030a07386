"""The files of the cache folder. Each is made once, is never seen half-made, and is checked
before use. One that is damaged is made again."""

import functools
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import xxhash
from filelock import FileLock

from briskgate.runners.origins import Origin, note_use

log = logging.getLogger(__name__)

SEAL = ".checksum"
READ_BYTES = 2**20
Result = TypeVar("Result")


class DamagedFileError(Exception):
    pass


def find_or_make(
    cache_dir: Path,
    name: str,
    origin: Origin,
    read: Callable[[Path], Result],
    write: Callable[[Path], object],
) -> Result:
    """`name` is that of a file or folder within the cache folder, and says all that it is made of.

    `read` raises DamagedFileError, or OSError. `write` makes it at the path that it is given.
    """
    path = cache_dir / name
    is_read_only = not is_writable(path.parent)
    if path.exists() and not is_read_only:
        note_use(path, origin)
    with suppress(OSError, DamagedFileError):
        return read(path)
    if is_read_only:
        path = _spare_dir() / name
        path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        try:
            return read(path)  # another process may have made it by now
        except FileNotFoundError:
            pass
        except (OSError, DamagedFileError):
            log.warning("%s is damaged and will be made again", path)
        if is_read_only:
            _warn_of_read_only(cache_dir)
        partial = path.with_suffix(".partial")
        remove(partial)
        try:
            write(partial)
            note_use(path, origin)
            remove(path)
            partial.rename(path)
        finally:
            remove(partial)
    return read(path)


def seal(folder: Path) -> None:
    (folder / SEAL).write_bytes(_checksum(folder))


def check_seal(folder: Path) -> Path:
    if (folder / SEAL).read_bytes() != _checksum(folder):
        raise DamagedFileError
    return folder


def _checksum(folder: Path) -> bytes:
    hasher = xxhash.xxh3_128()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not _is_incidental(path):
            hasher.update(f"{path.relative_to(folder)}:{path.stat().st_size}:".encode())
            with path.open("rb") as file:
                while data := file.read(READ_BYTES):
                    hasher.update(data)
    return hasher.hexdigest().encode()


def _is_incidental(path: Path) -> bool:
    """The seal itself, and what a file browser or an import leaves behind."""
    return path.name.startswith(".") or path.suffix == ".pyc"


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _spare_dir() -> Path:
    """It has one name, so that workers share it. It holds code, so it must be this user's alone."""
    folder = Path(tempfile.gettempdir(), f"briskgate-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"{folder} cannot stand in for the cache, as others can write to it")
    return folder


@functools.cache
def _warn_of_read_only(cache_dir: Path) -> None:
    log.warning("%s is not writable, so what it lacks is made in %s", cache_dir, _spare_dir())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
