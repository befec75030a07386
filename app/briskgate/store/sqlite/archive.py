"""The embedded archive. It holds users' data, so a file that cannot be read is never replaced."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from briskgate.errors import StartupError
from briskgate.store.contracts import HEAD, StoreError
from briskgate.store.sqlite.database import Database

log = logging.getLogger(__name__)

FILE_NAME = "history.sqlite3"
VERSION = 1
SWEEP_SECONDS = 60
SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS documents (key TEXT PRIMARY KEY, expires REAL NOT NULL);
CREATE INDEX IF NOT EXISTS by_expiry ON documents (expires);
CREATE TABLE IF NOT EXISTS fields (
    key TEXT REFERENCES documents ON DELETE CASCADE,
    field TEXT,
    value BLOB NOT NULL,
    PRIMARY KEY (key, field)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
READ = """
SELECT field, value FROM documents JOIN fields USING (key)
    WHERE key = ? AND expires > ? AND field IN ({})
"""
RENEW = (
    "INSERT INTO documents VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET expires = excluded.expires"
)
EXPIRE_SOME = """
DELETE FROM documents WHERE key IN (SELECT key FROM documents WHERE expires <= ? LIMIT 100)
"""


class SqliteArchive:
    kind = "sqlite"

    def __init__(self, folder: Path, ttl_seconds: float) -> None:
        self._database = Database(folder / FILE_NAME, _open)
        self._ttl_seconds = ttl_seconds or math.inf
        self._sweeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._sweeper = asyncio.create_task(self._sweep())

    async def read(self, key: str, fields: Sequence[str]) -> list[bytes | None]:
        query = READ.format(", ".join("?" * len(fields)))
        found = dict(self._database.read(query, (key, time.time(), *fields)))
        return [found.get(field) for field in fields]

    async def write(
        self, key: str, head: bytes | None, changes: Mapping[str, bytes | None]
    ) -> bool:
        def change(db: sqlite3.Connection) -> bool:
            now = time.time()
            db.execute("DELETE FROM documents WHERE key = ? AND expires <= ?", (key, now))
            if dict(db.execute(READ.format("?"), (key, now, HEAD))).get(HEAD) != head:
                return False
            if changes[HEAD] is None:
                db.execute("DELETE FROM documents WHERE key = ?", (key,))
                return True
            db.execute(RENEW, (key, now + self._ttl_seconds))
            for field, value in changes.items():
                db.execute("DELETE FROM fields WHERE key = ? AND field = ?", (key, field))
                if value is not None:
                    db.execute("INSERT INTO fields VALUES (?, ?, ?)", (key, field, value))
            return True

        is_written = await self._database.write(change)
        if is_written and None in changes.values():
            await self._database.scrub()
        return is_written

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
            await asyncio.wait([self._sweeper])
        await self._database.close()

    async def _sweep(self) -> None:
        def expire_some(db: sqlite3.Connection) -> int:
            return db.execute(EXPIRE_SOME, (time.time(),)).rowcount

        while True:
            try:
                while await self._database.write(expire_some):
                    await self._database.scrub()
            except StoreError as error:
                log.warning("Cannot delete expired conversations. %s", error)
            await asyncio.sleep(min(SWEEP_SECONDS, max(self._ttl_seconds, 1)))


def _open(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise StartupError(
                f"{path} has format {version}, and this Briskgate reads {VERSION}. Upgrade it."
            )
        connection.executescript(SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection
