"""Keeps usage in a file while its Redis is out of reach, so that a restart loses none of it."""

import asyncio
import logging
import secrets
from collections import Counter
from pathlib import Path

import filelock
import msgspec

from briskgate.store.ledger import Account, Batch

log = logging.getLogger(__name__)

Spooled = list[tuple[str, int, list[tuple[Account, dict[str, int]]]]]


class Spool:
    """Gateways may share the folder. Each locks its files, so one with no lock has been left."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / f"{secrets.token_hex(8)}.json"
        self._locks: dict[Path, filelock.BaseFileLock] = {}
        self._kept = b""
        self._has_warned = False

    def adopt(self) -> list[Batch]:
        """What gateways that have ended left here."""
        batches = []
        for path in self._folder.glob("*.json"):
            try:
                self._lock(path)
                spooled = msgspec.json.decode(path.read_bytes(), type=Spooled)
            except filelock.Timeout:
                continue
            except (OSError, ValueError) as error:
                log.error("The usage in %s cannot be read: %s", path, error)
                if lock := self._locks.pop(path, None):
                    lock.release()
                continue
            for writer, serial, counts in spooled:
                batches.append(Batch(writer, serial, {key: Counter(each) for key, each in counts}))
        return sorted(batches, key=lambda batch: batch.serial)

    async def keep(self, batches: list[Batch]) -> bool:
        """In place of all that it had, and had adopted. Says whether that worked."""
        spooled = [(writer, serial, list(counts.items())) for writer, serial, counts in batches]
        content = msgspec.json.encode(spooled) if batches else b""
        try:
            if content != self._kept or (self._locks and not content):
                await asyncio.to_thread(self._write, content)
        except OSError as error:
            if not self._has_warned:
                log.warning("Usage is only in memory. %s cannot hold it: %s", self._folder, error)
            self._has_warned = True
            return False
        self._kept = content
        return True

    def close(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()

    def _write(self, content: bytes) -> None:
        if content:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock(self._path)
            partial = self._path.with_suffix(".partial")
            partial.write_bytes(content)
            partial.replace(self._path)
        for path in [each for each in self._locks if not content or each != self._path]:
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
            self._locks.pop(path).release()

    def _lock(self, path: Path) -> None:
        if path not in self._locks:
            lock = filelock.FileLock(path.with_suffix(".lock"), thread_local=False)
            lock.acquire(blocking=False)
            self._locks[path] = lock
