"""Labels the documents that 0.1.0 wrote, once, while the server answers."""

import asyncio
import logging
import sqlite3

from briskgate.store.contracts import HEAD, Labeler, StoreError
from briskgate.store.sqlite.database import Database
from briskgate.store.sqlite.labels import set_labels

log = logging.getLogger(__name__)

PAGE = 500
RETRY_SECONDS = 10
SCHEMA = """
CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS migration_cursor (last_key TEXT NOT NULL);
"""
# 0.2.0 recorded LABELLED too, but counted on its next start for what 0.1.0 wrote after that.
LABELLED = "labels"
FINISHED = "labels, for the last time"
IS_RECORDED = "SELECT 1 FROM migrations WHERE name = ?"
NEXT_PAGE = f"""
SELECT key, CASE WHEN NOT EXISTS (SELECT 1 FROM labels WHERE labels.key = documents.key) THEN
    (SELECT CAST(value AS BLOB) FROM fields
        WHERE fields.key = documents.key AND field = '{HEAD}') END
    FROM documents WHERE key > ifnull((SELECT last_key FROM migration_cursor), '')
    ORDER BY key LIMIT ?
"""


class Migration:
    """A page and the cursor change in one transaction. So a later start goes on where this one
    stopped, and processes that start together share the pages."""

    def __init__(self, database: Database, labeler: Labeler) -> None:
        self._database = database
        self._labeler = labeler
        self._is_finished = asyncio.Event()

    async def run(self) -> None:
        while not self._is_finished.is_set():
            try:
                if await self._database.write(self._label_page):
                    self._is_finished.set()
            except StoreError as error:
                log.warning("Cannot index the older conversations yet. %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def labelled(self) -> None:
        if not self._database.read(IS_RECORDED, (LABELLED,)):
            await self._is_finished.wait()

    def _label_page(self, db: sqlite3.Connection) -> bool:
        """Returns whether there are no more."""
        if db.execute(IS_RECORDED, (FINISHED,)).fetchone():
            return True
        rows = db.execute(NEXT_PAGE, (PAGE,)).fetchall()
        for key, head in rows:
            if head and (labels := self._labeler(head)):
                set_labels(db, key, labels)
        db.execute("DELETE FROM migration_cursor")
        if len(rows) == PAGE:
            db.execute("INSERT INTO migration_cursor VALUES (?)", (rows[-1][0],))
            return False
        db.execute("INSERT OR IGNORE INTO migrations VALUES (?), (?)", (LABELLED, FINISHED))
        return True
