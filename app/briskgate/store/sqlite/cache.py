"""A cache in a file of its own, which can be deleted at no loss."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from briskgate.store.contracts import StoreDamagedError, StoreError
from briskgate.store.sqlite.database import Database

log = logging.getLogger(__name__)

FILE_NAME = "cache-v1.sqlite3"  # a new format takes a new name, and starts empty
QUESTIONS_FILE_NAME = "questions-v1.sqlite3"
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
CREATE TABLE IF NOT EXISTS tags (
    tag TEXT, key TEXT, expires REAL, PRIMARY KEY (tag, key)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS tags_by_expiry ON tags (expires);
COMMIT;
"""
SCAN = """
SELECT CAST(expires AS REAL), CAST(key AS TEXT), CAST(value AS BLOB) FROM entries
    WHERE expires > ? ORDER BY expires LIMIT ?
"""
DROP_ONE_IF_OVER = """
DELETE FROM entries WHERE (SELECT bytes FROM total) > ?
    AND rowid = (SELECT rowid FROM entries ORDER BY expires LIMIT 1)
"""


class SqliteCache:
    """A file that turns out to be damaged, at the start or later, is replaced by an empty one."""

    kind = "sqlite"

    def __init__(
        self, folder: Path, budget: int, ttl_seconds: float, name: str = FILE_NAME
    ) -> None:
        """Raises StoreError if the file can be neither opened nor replaced."""
        self._path = folder / name
        self._budget = budget
        self._ttl_seconds = ttl_seconds
        self._replacing: asyncio.Task[None] | None = None
        self._database: Database | None
        try:
            self._database = self._open()
        except StoreDamagedError:
            self._database = self._start_afresh()

    async def get(self, key: str) -> bytes | None:
        query = "SELECT CAST(value AS BLOB) FROM entries WHERE key = ? AND expires > ?"
        rows = self._read(query, key, time.time())
        return rows[0][0] if rows else None

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [await self.get(key) for key in keys]

    async def scan(self, after: float, count: int) -> list[tuple[float, str, bytes | None]]:
        return self._read(SCAN, max(after, time.time()), count)

    async def put(self, key: str, value: bytes, tags: Collection[str] = ()) -> None:
        def insert(db: sqlite3.Connection) -> None:
            now = time.time()
            db.execute("DELETE FROM entries WHERE key = ? OR expires <= ?", (key, now))
            db.execute(
                "INSERT INTO entries VALUES (?, ?, ?)", (key, now + self._ttl_seconds, value)
            )
            self._add_tags(db, key, tags)
            while db.execute(DROP_ONE_IF_OVER, (self._budget,)).rowcount:
                pass

        if len(value) <= self._budget:
            await self._write(insert)

    async def drop(self, keys: Sequence[str]) -> int:
        return await self._delete("entries WHERE key = ?", [(key,) for key in keys])

    async def purge(self, pattern: str) -> int:
        return await self._delete("entries WHERE key GLOB ?", [(pattern,)])

    async def tag(self, key: str, tags: Collection[str]) -> None:
        await self._write(lambda db: self._add_tags(db, key, tags))

    async def tagged(self, tag: str, count: int) -> list[str]:
        rows = self._read("SELECT CAST(key AS TEXT) FROM tags WHERE tag = ? LIMIT ?", tag, count)
        return [key for (key,) in rows]

    async def untag(self, tag: str, keys: Sequence[str]) -> None:
        await self._delete("tags WHERE tag = ? AND key = ?", [(tag, key) for key in keys])

    async def close(self) -> None:
        if self._replacing:
            await self._replacing
        if self._database:
            await self._database.close()

    def _add_tags(self, db: sqlite3.Connection, key: str, tags: Collection[str]) -> None:
        now = time.time()
        db.execute("DELETE FROM tags WHERE expires <= ?", (now,))
        rows = [(tag, key, now + self._ttl_seconds) for tag in tags]
        db.executemany("REPLACE INTO tags VALUES (?, ?, ?)", rows)

    def _read(self, query: str, *parameters: object) -> list[Any]:
        if database := self._database:
            with self._replacing_if_damaged(database):
                return database.read(query, parameters)
        return []

    async def _write(self, change: Callable[[sqlite3.Connection], None]) -> None:
        if database := self._database:
            with self._replacing_if_damaged(database):
                await database.write(change)

    async def _delete(self, target: str, rows: Sequence[tuple[str, ...]]) -> int:
        query = f"DELETE FROM {target}"
        deleted = 0
        if database := self._database:
            with self._replacing_if_damaged(database):
                deleted = await database.write(lambda db: db.executemany(query, rows).rowcount)
                await database.scrub()
        return deleted

    @contextlib.contextmanager
    def _replacing_if_damaged(self, database: Database) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if database is not self._database:  # another call has found the damage
                return
            if not isinstance(error, StoreDamagedError):
                raise
            self._database = None
            self._replacing = asyncio.create_task(self._replace(database))

    async def _replace(self, damaged: Database) -> None:
        try:
            await damaged.close()
            self._database = await asyncio.to_thread(self._start_afresh)
        except StoreError as error:
            log.warning("Going on without the response cache in %s. %s", self._path, error)

    def _start_afresh(self) -> Database:
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(OSError):  # then it fails to open again
                Path(f"{self._path}{suffix}").unlink()
        database = self._open()
        log.warning("%s was damaged. It held only cached replies, and starts empty", self._path)
        return database

    def _open(self) -> Database:
        return Database(self._path, lambda db: db.executescript(SCHEMA))
