"""The embedded archive. It holds users' data, so a file that cannot be read is never replaced."""

import asyncio
import json
import logging
import math
import sqlite3
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from briskgate.errors import StartupError
from briskgate.store.contracts import HEAD, READ_BYTES, Document, Found, Labeler, Labels, StoreError
from briskgate.store.sqlite import labels, ledger, migration, notices
from briskgate.store.sqlite.database import Database
from briskgate.store.sqlite.ledger import SqliteLedger
from briskgate.store.sqlite.notices import SqliteNotices
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

FILE_NAME = "history.sqlite3"
VERSION = 1
SWEEP_SECONDS = 60
INLINE_FIELDS = 64  # a read of more fields, or of more bytes, goes to a thread
INLINE_BYTES = 2**17
ERASED_FIELDS = 2000  # in one transaction, so that other writes get their turn
ERASED_BYTES = 4 * 2**20
DELETED = 0  # as a time of expiry
SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;  -- on macOS, a plain fsync leaves the data in the drive's cache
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
{labels.SCHEMA}
{migration.SCHEMA}
{ledger.SCHEMA}
{notices.SCHEMA}
PRAGMA user_version = {VERSION};
COMMIT;
"""
# Triggers keep the count, so it stays right whichever release or setting writes to the file.
COUNT_BYTES = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS usage AS
    SELECT substr(key, 1, instr(key, ':')) AS prefix, sum(length(field) + length(value)) AS bytes
    FROM fields GROUP BY 1;
CREATE UNIQUE INDEX IF NOT EXISTS by_prefix ON usage (prefix);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON fields BEGIN
    INSERT INTO usage
        VALUES (substr(new.key, 1, instr(new.key, ':')), length(new.field) + length(new.value))
        ON CONFLICT (prefix) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON fields BEGIN
    UPDATE usage SET bytes = bytes - length(old.field) - length(old.value)
        WHERE prefix = substr(old.key, 1, instr(old.key, ':'));
END;
COMMIT;
"""
SELECT = """
SELECT field, {} FROM documents JOIN fields USING (key)
    WHERE key = ? AND expires > ? AND field IN (SELECT value FROM json_each(?))
"""
READ = SELECT.format("CAST(value AS BLOB)")
MEASURE = SELECT.format("length(value)")  # which SQLite knows without reading the value
RENEW = (
    "INSERT INTO documents VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET expires = excluded.expires"
)
SOME_EXPIRED = f"""
SELECT key, field, ifnull(length(value), 0) FROM documents LEFT JOIN fields USING (key)
    WHERE expires <= ? LIMIT {ERASED_FIELDS}
"""
EXPORT = """
SELECT key, expires, field, CAST(value AS BLOB) FROM documents CROSS JOIN fields USING (key)
    WHERE +expires > ? ORDER BY key
"""
EXISTING = (
    "SELECT key FROM documents WHERE +expires > ? AND key IN (SELECT value FROM json_each(?))"
)
INSERT_FIELD = "INSERT INTO fields VALUES (?, ?, ?)"
DELETE_FIELD = "DELETE FROM fields WHERE key = ? AND field = ?"
DELETE_IF_EMPTY = """
DELETE FROM documents WHERE key = :key AND NOT EXISTS (SELECT 1 FROM fields WHERE key = :key)
"""


class SqliteArchive:
    kind = "sqlite"

    def __init__(self, folder: Path, ttl_seconds: float, labeler: Labeler) -> None:
        path = folder / FILE_NAME
        try:
            self._database = Database(path, partial(_prepare, path))
        except StoreError as error:
            raise StartupError(f"Cannot open {path}: {error}. Choose another --data-dir.") from None
        self.ledger = SqliteLedger(self._database)
        self.notices = SqliteNotices(self._database)
        self._ttl_seconds = ttl_seconds or math.inf
        self._labeler = labeler
        self._migration = migration.Migration(self._database, labeler)
        self.labelled = self._migration.labelled
        self._upkeep: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._upkeep = [asyncio.create_task(job) for job in (self._migration.run(), self._sweep())]

    async def read(self, key: str, fields: Sequence[str]) -> list[bytes | None]:
        sizes = dict(await self._select(MEASURE, key, fields, 0))
        wanted = []
        total = 0
        for field in fields:
            wanted.append(field)
            total += sizes.get(field, 0)
            if total > READ_BYTES:
                break
        found = dict(await self._select(READ, key, wanted, total)) if sizes else {}
        return [found.get(field) for field in wanted]

    async def write(
        self, key: str, head: bytes | None, changes: Mapping[str, bytes | None]
    ) -> bool:
        """A deleted document expires in one step, and is then erased a part at a time."""

        def change(db: sqlite3.Connection) -> bool:
            now = time.time()
            db.execute("DELETE FROM documents WHERE key = ? AND expires <= ?", (key, now))
            if dict(db.execute(READ, (key, now, json.dumps([HEAD])))).get(HEAD) != head:
                return False
            if changes[HEAD] is None:
                db.execute(RENEW, (key, DELETED))
                return True
            db.execute(RENEW, (key, now + self._ttl_seconds))
            db.executemany(DELETE_FIELD, ((key, field) for field in changes))
            rows = ((key, field, value) for field, value in changes.items() if value is not None)
            db.executemany(INSERT_FIELD, rows)
            if (new := self._labels_of(changes[HEAD])) != self._labels_of(head):
                labels.set_labels(db, key, new)
            return True

        is_written = await self._database.write(change)
        if is_written and None in changes.values():
            await self._erase_expired(DELETED)
        return is_written

    async def count_bytes(self) -> None:
        await self._database.write(lambda db: db.executescript(COUNT_BYTES))

    async def stored_bytes(self, tenant: str) -> int:
        rows = self._database.read("SELECT bytes FROM usage WHERE prefix = ?", (f"{tenant}:",))
        return rows[0][0] if rows else 0

    async def find(
        self, tenant: str, label: str, after: Found | None, count: int, *, descending: bool
    ) -> list[Found]:
        query = labels.find_query(tenant, label, after, count, descending=descending)
        return [Found(place, key.partition(":")[2]) for place, key in self._database.read(*query)]

    async def count(self, tenant: str, label: str) -> int:
        return int(self._database.read(labels.COUNT, (f"{tenant}:{label}",))[0][0])

    async def export(self) -> AsyncGenerator[Document, None]:
        """One query reads them all, so they are as they were at one moment."""
        cursor = await self._database.call_reader(lambda db: db.execute(EXPORT, (time.time(),)))
        documents = _documents(cursor)
        while batch := await self._database.call_reader(lambda _: _take_batch(documents)):
            for document in batch:
                yield document

    async def existing(self, keys: Sequence[str]) -> list[str]:
        rows = await self._database.read_on_thread(EXISTING, (time.time(), json.dumps(keys)))
        return [key for (key,) in rows]

    async def replace(self, documents: Sequence[Document]) -> None:
        def change(db: sqlite3.Connection) -> None:
            for key, expires, fields in documents:
                db.execute("DELETE FROM documents WHERE key = ?", (key,))
                db.execute(RENEW, (key, expires or math.inf))
                db.executemany(INSERT_FIELD, ((key, *field) for field in fields.items()))
                labels.set_labels(db, key, self._labels_of(fields.get(HEAD)))

        await self._database.write(change)

    async def close(self) -> None:
        await cancel_all(self._upkeep)
        await self._database.close()

    def _labels_of(self, head: bytes | None) -> Labels | None:
        return self._labeler(head) if head else None

    async def _select(self, query: str, key: str, fields: Sequence[str], size: int) -> list[Any]:
        parameters = (key, time.time(), json.dumps(fields))
        if len(fields) <= INLINE_FIELDS and size <= INLINE_BYTES:
            return self._database.read(query, parameters)
        return await self._database.read_on_thread(query, parameters)

    async def _erase_expired(self, by: float) -> None:
        while await self._database.write(partial(_erase_some, by)):
            pass
        await self._database.scrub()

    async def _sweep(self) -> None:
        """It also finishes any deletion that an earlier process left half done."""
        while True:
            try:
                await self._erase_expired(time.time())
            except StoreError as error:
                log.warning("Cannot delete expired conversations. %s", error)
            await asyncio.sleep(min(SWEEP_SECONDS, max(self._ttl_seconds, 1)))


def _documents(rows: sqlite3.Cursor) -> Iterator[Document]:
    for (key, expires), fields in groupby(rows, lambda row: row[:2]):
        yield Document(
            key, None if expires == math.inf else expires, dict(row[2:] for row in fields)
        )


def _take_batch(documents: Iterator[Document]) -> list[Document]:
    batch = []
    size = 0
    while size < READ_BYTES and (document := next(documents, None)):
        batch.append(document)
        size += sum(map(len, document.fields.values()))
    return batch


def _erase_some(expired_by: float, db: sqlite3.Connection) -> bool:
    """Returns whether there may be more."""
    rows = db.execute(SOME_EXPIRED, (expired_by,)).fetchall()
    erased = []
    total = 0
    for key, field, size in rows:
        erased.append((key, field))
        total += size
        if total > ERASED_BYTES:
            break
    db.executemany(DELETE_FIELD, erased)
    db.executemany(DELETE_IF_EMPTY, [{"key": key} for key in dict(erased)])
    return len(rows) == ERASED_FIELDS or total > ERASED_BYTES


def _prepare(path: Path, db: sqlite3.Connection) -> None:
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        raise StartupError(
            f"{path} has format {version}, and this Briskgate reads {VERSION}. Upgrade it."
        )
    db.executescript(SCHEMA)
