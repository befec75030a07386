"""One SQLite file, used from the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from briskgate.errors import StartupError
from briskgate.store.contracts import StoreError

Result = TypeVar("Result")


class Database:
    """Writes go to a thread. Reads stay on the event loop: under WAL they never wait for a
    writer, and one takes less time than the handover to a thread would."""

    def __init__(self, path: Path, connect: Callable[[Path], sqlite3.Connection]) -> None:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._writer = connect(path)
            self._reader = sqlite3.connect(path, timeout=0.05)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"Cannot open {path}: {error}. Choose another --data-dir.") from None
        self._writer.execute("PRAGMA secure_delete = ON")  # overwrites what is deleted
        self._thread = ThreadPoolExecutor(1, "store")

    def read(self, query: str, parameters: Sequence[object]) -> list[Any]:
        try:
            return self._reader.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from error

    async def write(self, change: Callable[[sqlite3.Connection], Result]) -> Result:
        """In one transaction, which other processes on the same file wait for."""

        def transact() -> Result:
            with self._writer as db:
                db.execute("BEGIN IMMEDIATE")
                return change(db)

        return await self._on_thread(transact)

    async def scrub(self) -> None:
        """Empty the write-ahead log, where deleted rows would linger."""
        await self._on_thread(
            lambda: self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        )

    async def close(self) -> None:
        self._reader.close()
        await self._on_thread(self._writer.close)
        self._thread.shutdown()

    async def _on_thread(self, call: Callable[[], Result]) -> Result:
        try:
            return await asyncio.wrap_future(self._thread.submit(call))
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from error
