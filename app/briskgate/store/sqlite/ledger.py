"""The ledger of usage, as tables of the history's file."""

import functools
import json
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping

from briskgate.store.ledger import (
    HOLD_SECONDS,
    MAX_NAMES,
    Account,
    Batch,
    Claim,
    Counts,
    Hold,
    Ledger,
    Period,
    Split,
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
CREATE TABLE IF NOT EXISTS shares_v1 (
    day TEXT, tenant TEXT, model TEXT, split TEXT, who TEXT, name TEXT, amount INTEGER NOT NULL,
    PRIMARY KEY (day, tenant, split, who, model, name)
) WITHOUT ROWID;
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
ADD_SHARE = """
INSERT INTO shares_v1 VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (day, tenant, split, who, model, name)
    DO UPDATE SET amount = amount + excluded.amount
"""
CLEAR_SHARE = "DELETE FROM shares_v1 WHERE (day, tenant, model, split, who) = (?, ?, ?, ?, ?)"
OF_SPLIT = "FROM shares_v1 WHERE (day, tenant, split) = (?, ?, ?)"
NAMES = f"SELECT DISTINCT who {OF_SPLIT}"
READ_SHARES = f"SELECT model, who, json_group_object(name, amount) {OF_SPLIT} GROUP BY who, model"
FORGET = """
DELETE FROM shares_v1 WHERE day IN (SELECT day FROM ledger_v1 WHERE tenant = :tenant)
    AND (tenant, split, who) = (:tenant, 'user', :user)
"""
SPENT = """
SELECT total(amount) FROM ledger_v1 WHERE day IN (SELECT value FROM json_each(:days))
    AND tenant = :tenant AND name IN (SELECT value FROM json_each(:counts))
"""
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
            db.executemany(CLEAR, (each[:3] for each in counts if each.is_total))
            db.executemany(CLEAR_SHARE, (each for each in counts if not each.is_total))
            _add(db, counts)

        await self._database.write(change)

    async def hold(
        self, writer: str, period: Period, claims: Mapping[str, Claim]
    ) -> dict[str, Hold]:
        counted = {"days": json.dumps(period.days), "counts": json.dumps(period.counts)}

        def change(db: sqlite3.Connection) -> dict[str, Hold]:
            now = time.time()
            db.execute("DELETE FROM holds WHERE expires < ?", (now,))
            holds = {}
            for tenant, claim in claims.items():
                ((spent,),) = db.execute(SPENT, counted | {"tenant": tenant})
                ((others,),) = db.execute(HELD_BY_OTHERS, (period.name, tenant, writer))
                holds[tenant] = Hold(int(spent), grant(claim, int(spent + others)))
                row = (period.name, tenant, writer, holds[tenant].held, now + HOLD_SECONDS)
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

    async def shares(self, day: str, tenant: str, by: Split) -> Counts:
        def read(db: sqlite3.Connection) -> Counts:
            return {
                Account(day, tenant, model, by, who): Counter(json.loads(counts))
                for model, who, counts in db.execute(READ_SHARES, (day, tenant, by))
            }

        return await self._database.call_reader(read)

    async def forget_user(self, tenant: str, user: str) -> None:
        await self._database.write(lambda db: db.execute(FORGET, {"tenant": tenant, "user": user}))
        await self._database.scrub()


def _add(db: sqlite3.Connection, counts: Counts) -> None:
    @functools.cache
    def names_in(*split: str) -> set[str]:
        return {who for (who,) in db.execute(NAMES, split)}

    for account, each in counts.items():
        if account.is_total:
            db.executemany(ADD, ((*account[:3], *count) for count in each.items()))
            continue
        names = names_in(account.day, account.tenant, account.by)
        if account.who in names or len(names) < MAX_NAMES:
            names.add(account.who)
            db.executemany(ADD_SHARE, ((*account, *count) for count in each.items()))
