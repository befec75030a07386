"""The ledger of usage, as a table of the history's file."""

import sqlite3
from collections import Counter

from briskgate.store.contracts import FIRST_DAY, LAST_DAY, Account, Counts
from briskgate.store.sqlite.database import Database

SCHEMA = """
CREATE TABLE IF NOT EXISTS ledger_v1 (
    day TEXT, tenant TEXT, model TEXT, name TEXT, amount INTEGER NOT NULL,
    PRIMARY KEY (day, tenant, model, name)
) WITHOUT ROWID;
"""
ADD = """
INSERT INTO ledger_v1 VALUES (?, ?, ?, ?, ?) ON CONFLICT (day, tenant, model, name)
    DO UPDATE SET amount = amount + excluded.amount
"""
CLEAR = "DELETE FROM ledger_v1 WHERE (day, tenant, model) = (?, ?, ?)"
READ = "SELECT * FROM ledger_v1 WHERE day BETWEEN ? AND ?"


class SqliteLedger:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, writer: str, serial: int, counts: Counts) -> None:
        """A write that fails here has not been made, so none is ever made twice."""
        await self._database.write(lambda db: _add(db, counts))

    async def replace(self, counts: Counts) -> None:
        def change(db: sqlite3.Connection) -> None:
            db.executemany(CLEAR, counts)
            _add(db, counts)

        await self._database.write(change)

    async def read(self, first_day: str = FIRST_DAY, last_day: str = LAST_DAY) -> Counts:
        def read(db: sqlite3.Connection) -> Counts:
            counts: Counts = {}
            for *account, name, amount in db.execute(READ, (first_day, last_day)):
                counts.setdefault(Account(*account), Counter())[name] = int(amount)
            return counts

        return await self._database.call_reader(read)


def _add(db: sqlite3.Connection, counts: Counts) -> None:
    rows = ((*account, *count) for account, each in counts.items() for count in each.items())
    db.executemany(ADD, rows)
