"""The ledger of usage, as tables of the history's file."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping

from briskgate.store.ledger import (
    CHARGED,
    HOLD_SECONDS,
    Account,
    Batch,
    Claim,
    Counts,
    Hold,
    Ledger,
    grant,
)
from briskgate.store.sqlite.database import Database

PAGE = 500  # accounts
SCHEMA = """
CREATE TABLE IF NOT EXISTS ledger_v1 (
    day TEXT, tenant TEXT, model TEXT, name TEXT, amount INTEGER NOT NULL,
    PRIMARY KEY (day, tenant, model, name)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS ledger_by_tenant ON ledger_v1 (tenant, day, model);
CREATE TABLE IF NOT EXISTS holds (
    day TEXT, tenant TEXT, writer TEXT, tokens INTEGER NOT NULL, expires REAL NOT NULL,
    PRIMARY KEY (day, tenant, writer)
) WITHOUT ROWID;
"""
ADD = """
INSERT INTO ledger_v1 VALUES (?, ?, ?, ?, ?) ON CONFLICT (day, tenant, model, name)
    DO UPDATE SET amount = amount + excluded.amount
"""
CLEAR = "DELETE FROM ledger_v1 WHERE (day, tenant, model) = (?, ?, ?)"
SPENT = f"SELECT total(amount) FROM ledger_v1 WHERE (day, tenant) = (?, ?) AND name IN {CHARGED}"
HELD_BY_OTHERS = "SELECT total(tokens) FROM holds WHERE (day, tenant) = (?, ?) AND writer != ?"
READ = "SELECT day, tenant, model, json_group_object(name, amount) FROM ledger_v1"
READ_ALL = f"""{READ} WHERE (day, tenant, model) > (:day, :tenant, :model) AND day <= :last
    GROUP BY day, tenant, model ORDER BY day, tenant, model LIMIT {PAGE}
"""
READ_TENANT = f"""{READ} INDEXED BY ledger_by_tenant
    WHERE tenant = :tenant AND (day, model) > (:day, :model) AND day <= :last
    GROUP BY day, model ORDER BY day, model LIMIT {PAGE}
"""


class SqliteLedger(Ledger):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, batch: Batch) -> None:
        """A write that fails here has not been made, so none is ever made twice."""
        await self._database.write(lambda db: _add(db, batch.counts))

    async def replace(self, counts: Counts) -> None:
        def change(db: sqlite3.Connection) -> None:
            db.executemany(CLEAR, counts)
            _add(db, counts)

        await self._database.write(change)

    async def hold(self, writer: str, day: str, claims: Mapping[str, Claim]) -> dict[str, Hold]:
        def change(db: sqlite3.Connection) -> dict[str, Hold]:
            now = time.time()
            db.execute("DELETE FROM holds WHERE expires < ?", (now,))
            holds = {}
            for tenant, claim in claims.items():
                ((spent,),) = db.execute(SPENT, (day, tenant))
                ((others,),) = db.execute(HELD_BY_OTHERS, (day, tenant, writer))
                holds[tenant] = Hold(int(spent), grant(claim, int(spent + others)))
                row = (day, tenant, writer, holds[tenant].held, now + HOLD_SECONDS)
                db.execute("REPLACE INTO holds VALUES (?, ?, ?, ?, ?)", row)
            return holds

        return await self._database.write(change)

    async def pages(
        self, tenant: str | None, first_day: str, last_day: str
    ) -> AsyncIterator[Counts]:
        after = Account(first_day, tenant or "", "")

        def read(db: sqlite3.Connection) -> Counts:
            rows = db.execute(
                READ_TENANT if tenant else READ_ALL, {**after._asdict(), "last": last_day}
            )
            return {Account(*account): Counter(json.loads(counts)) for *account, counts in rows}

        while page := await self._database.call_reader(read):
            yield page
            after = next(reversed(page))


def _add(db: sqlite3.Connection, counts: Counts) -> None:
    rows = ((*account, *count) for account, each in counts.items() for count in each.items())
    db.executemany(ADD, rows)
