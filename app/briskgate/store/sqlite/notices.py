"""Notices, as a table of the history's file, for the gateways that share it."""

import sqlite3
import time
from collections.abc import Sequence

from briskgate.store.contracts import BRIEF
from briskgate.store.sqlite.database import Database

SCHEMA = """
CREATE TABLE IF NOT EXISTS erasures_v1 (subject TEXT PRIMARY KEY, mark INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS erasures_by_mark ON erasures_v1 (mark);
"""
NEXT_MARK = "SELECT max(?, ifnull(max(mark), 0) + 1) FROM erasures_v1"
EXPIRE = f"DELETE FROM erasures_v1 WHERE mark < ? AND subject GLOB '{BRIEF}*'"
AFTER = "SELECT CAST(subject AS TEXT), mark FROM erasures_v1 WHERE mark > ? ORDER BY mark"


class SqliteNotices:
    never_waits = True

    def __init__(self, database: Database) -> None:
        self._database = database

    async def post(self, subjects: Sequence[str], brief_seconds: float) -> int:
        def change(db: sqlite3.Connection) -> int:
            ((mark,),) = db.execute(NEXT_MARK, (time.time_ns() // 1000,))
            db.execute(EXPIRE, (mark - brief_seconds * 10**6,))
            rows = [(subject, mark) for subject in subjects]
            db.executemany("REPLACE INTO erasures_v1 VALUES (?, ?)", rows)
            return int(mark)

        return await self._database.write(change)

    async def after(self, mark: int) -> list[tuple[str, int]]:
        return self._database.read(AFTER, (mark,))
