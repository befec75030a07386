"""A cache in a file of its own, which can be deleted at no loss."""

import logging
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from briskgate.store.sqlite.database import Database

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


class SqliteCache:
    kind = "sqlite"

    def __init__(self, folder: Path, budget: int, ttl_seconds: float) -> None:
        self._database = Database(folder / FILE_NAME, _open)
        self._budget = budget
        self._ttl_seconds = ttl_seconds

    async def get(self, key: str) -> bytes | None:
        query = "SELECT value FROM entries WHERE key = ? AND expires > ?"
        rows = self._database.read(query, (key, time.time()))
        return rows[0][0] if rows else None

    async def put(self, key: str, value: bytes) -> None:
        def insert(db: sqlite3.Connection) -> None:
            now = time.time()
            db.execute("DELETE FROM entries WHERE key = ? OR expires <= ?", (key, now))
            db.execute(
                "INSERT INTO entries VALUES (?, ?, ?)", (key, now + self._ttl_seconds, value)
            )
            while db.execute(DROP_ONE_IF_OVER, (self._budget,)).rowcount:
                pass

        if len(value) <= self._budget:
            await self._database.write(insert)

    async def drop(self, keys: Sequence[str]) -> None:
        await self._delete("key = ?", keys)

    async def purge(self, pattern: str) -> int:
        return await self._delete("key GLOB ?", [pattern])

    async def close(self) -> None:
        await self._database.close()

    async def _delete(self, condition: str, values: Sequence[str]) -> int:
        query = f"DELETE FROM entries WHERE {condition}"
        rows = [(value,) for value in values]
        deleted = await self._database.write(lambda db: db.executemany(query, rows).rowcount)
        await self._database.scrub()
        return deleted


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
