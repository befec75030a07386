"""The embedded store."""

import asyncio
import logging
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from briskgate.errors import StartupError
from briskgate.store.store import StoreError

log = logging.getLogger(__name__)

FILE_NAME = "cache-v1.sqlite3"  # a new format takes a new name, and starts empty
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, expires REAL, value BLOB);
CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS bytes;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries
    BEGIN UPDATE total SET bytes = bytes + length(new.value); END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries
    BEGIN UPDATE total SET bytes = bytes - length(old.value); END;
COMMIT;
"""
DROP_ONE_IF_OVER = """
DELETE FROM entries WHERE (SELECT bytes FROM total) > ?
    AND rowid = (SELECT rowid FROM entries ORDER BY expires LIMIT 1)
"""


class SqliteStore:
    """Writes go to a thread. Reads stay on the event loop: under WAL they never wait for a
    writer, and one takes less time than the handover to a thread would."""

    kind = "sqlite"

    def __init__(self, folder: Path, budget: int) -> None:
        self._budget, path = budget, folder / FILE_NAME
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._writer = _open(path)
            self._reader = sqlite3.connect(path, timeout=0)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"Cannot open {path}: {error}. Choose another --data-dir.") from None
        self._thread = ThreadPoolExecutor(1, "store")

    async def get(self, key: str) -> bytes | None:
        query = "SELECT value FROM entries WHERE key = ? AND expires > ?"
        try:
            row = self._reader.execute(query, (key, time.time())).fetchone()
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from error
        return row[0] if row else None

    async def put(self, key: str, value: bytes, ttl_seconds: float) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._put, key, value, ttl_seconds))
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from error

    async def close(self) -> None:
        self._reader.close()
        await asyncio.wrap_future(self._thread.submit(self._writer.close))
        self._thread.shutdown()

    def _put(self, key: str, value: bytes, ttl_seconds: float) -> None:
        if len(value) > self._budget:
            return
        now = time.time()
        with self._writer as db:
            db.execute("DELETE FROM entries WHERE key = ? OR expires <= ?", (key, now))
            db.execute("INSERT INTO entries VALUES (?, ?, ?)", (key, now + ttl_seconds, value))
            while db.execute(DROP_ONE_IF_OVER, (self._budget,)).rowcount:
                pass


def _open(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        connection.executescript(SCHEMA)
    except sqlite3.DatabaseError as error:
        connection.close()
        if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            raise
        log.warning("%s is damaged. It holds only cached replies, and starts again empty", path)
        for suffix in ("", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        return _open(path)
    return connection
