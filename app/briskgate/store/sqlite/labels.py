"""The labels by which the embedded archive's documents are found."""

import sqlite3

from briskgate.store.contracts import MOST_COUNTED, Found, Labels

SCHEMA = """
CREATE TABLE IF NOT EXISTS labels (
    label TEXT, place TEXT, key TEXT REFERENCES documents ON DELETE CASCADE,
    PRIMARY KEY (label, place, key)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS labels_by_key ON labels (key);
"""
FIND = """
SELECT place, key FROM labels WHERE label = ? AND (place, key) {0} (?, ?)
    ORDER BY place {1}, key {1} LIMIT ?
"""
COUNT = f"SELECT count(*) FROM (SELECT 1 FROM labels WHERE label = ? LIMIT {MOST_COUNTED})"


def set_labels(db: sqlite3.Connection, key: str, labels: Labels | None) -> None:
    db.execute("DELETE FROM labels WHERE key = ?", (key,))
    if labels:
        tenant = key.partition(":")[0]
        rows = ((f"{tenant}:{name}", labels.place, key) for name in labels.names)
        db.executemany("INSERT INTO labels VALUES (?, ?, ?)", rows)


def find_query(
    tenant: str, label: str, after: Found | None, count: int, *, descending: bool
) -> tuple[str, list[object]]:
    place, name = after or Found("~" if descending else "", "")
    query = FIND.format(*(("<", "DESC") if descending else (">", "ASC")))
    return query, [f"{tenant}:{label}", place, f"{tenant}:{name}", count]
