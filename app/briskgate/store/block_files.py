"""A cache of large values, as a file for each, which several processes share.

A file's time of modification is that of its last use. Nothing is flushed, since readers check each
value. The folder can be deleted at any time.
"""

import asyncio
import contextlib
import fcntl
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

from briskgate.store.contracts import StoreError

FOLDER_NAME = "context-v1"  # a new format takes a new name, and starts empty
UNFINISHED_NAME = "#unfinished"
TOTAL_NAME = "#total"  # the bytes of all values, or more. Its lock guards every change
EVICT_TO = 7 / 8  # of the budget, so that the folder is seldom listed
SPARE_DISK_BYTES = 512 * 2**20  # left for history, which cannot be computed again
SWEEP_SECONDS = 300
Result = TypeVar("Result")


class Entry(NamedTuple):
    used_at: float
    size: int
    name: str


class BlockFiles:
    kind = "disk"

    def __init__(self, folder: Path, budget: int, ttl_seconds: float) -> None:
        self.budget = budget
        self._folder = folder
        self._ttl_seconds = ttl_seconds

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        def read(path: Path) -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return path.read_bytes() if self._is_fresh(path.stat().st_mtime) else None
            return None

        return await self._in_thread(lambda: [read(self._path(key)) for key in keys])

    async def touch(self, keys: Sequence[str]) -> list[int]:
        now = time.time_ns()

        def renew(path: Path, index: int) -> bool:
            with contextlib.suppress(FileNotFoundError):
                if self._is_fresh(path.stat().st_mtime):
                    used_at = now - index * 1000
                    os.utime(path, ns=(used_at, used_at))
                    return True
            return False

        return await self._in_thread(
            lambda: [index for index, key in enumerate(keys) if not renew(self._path(key), index)]
        )

    async def put_many(self, entries: Mapping[str, bytes]) -> None:
        await self._in_thread(lambda: self._put(entries))

    async def drop(self, keys: Sequence[str]) -> int:
        return await self._in_thread(lambda: self._remove(set(keys).__contains__))

    async def purge(self, pattern: str) -> int:
        return await self._in_thread(lambda: self._remove(lambda key: fnmatchcase(key, pattern)))

    async def sweep_forever(self) -> None:
        """Removes what has expired. The budget is for writers, as other servers may have others."""
        while True:
            with contextlib.suppress(StoreError):  # workers say so when they cannot write
                await self.drop([])
            await asyncio.sleep(min(SWEEP_SECONDS, self._ttl_seconds))

    async def close(self) -> None:
        pass

    def _put(self, entries: Mapping[str, bytes]) -> None:
        size = sum(map(len, entries.values()))
        if size > self.budget:
            return
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if shutil.disk_usage(self._folder).free < size + SPARE_DISK_BYTES:
            raise StoreError(f"The disk of {self._folder} is nearly full.")
        with self._locked() as counter:
            total = int.from_bytes(os.pread(counter, 8, 0))
            if not total or total + size > self.budget:
                total = self._evict(self._entries(), int(self.budget * EVICT_TO) - size)
            os.pwrite(counter, (total + size).to_bytes(8), 0)  # first, in case this process dies
            unfinished = self._folder / UNFINISHED_NAME
            for key, value in entries.items():
                unfinished.write_bytes(value)
                unfinished.rename(self._path(key))

    def _remove(self, is_unwanted: Callable[[str], bool]) -> int:
        if not self._folder.exists():
            return 0
        with self._locked() as counter:
            entries = set(self._entries())
            unwanted = {each for each in entries if is_unwanted(unquote(each.name))}
            for name in (*(each.name for each in unwanted), UNFINISHED_NAME):
                (self._folder / name).unlink(missing_ok=True)
            os.pwrite(counter, self._evict(entries - unwanted, math.inf).to_bytes(8), 0)
        return len(unwanted)

    def _evict(self, entries: Iterable[Entry], most_bytes: float) -> int:
        """Returns the bytes that are left."""
        oldest_first = sorted(entries)
        total = sum(entry.size for entry in oldest_first)
        for used_at, size, name in oldest_first:
            if total <= most_bytes and self._is_fresh(used_at):
                break
            (self._folder / name).unlink(missing_ok=True)
            total -= size
        return total

    def _entries(self) -> Iterator[Entry]:
        with os.scandir(self._folder) as files:
            for file in files:
                if not file.name.startswith("#"):
                    status = file.stat()
                    yield Entry(status.st_mtime, status.st_size, file.name)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        counter = os.open(self._folder / TOTAL_NAME, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(counter, fcntl.LOCK_EX)
            yield counter
        finally:
            os.close(counter)

    def _is_fresh(self, used_at: float) -> bool:
        return used_at > time.time() - self._ttl_seconds

    def _path(self, key: str) -> Path:
        return self._folder / quote(key, safe=":")

    async def _in_thread(self, call: Callable[[], Result]) -> Result:
        try:
            return await asyncio.to_thread(call)
        except OSError as error:
            raise StoreError(f"{self._folder}: {error.strerror}.") from None
