"""The labels by which the embedded archive's documents are found."""

import sqlite3

from briskgate.store.contracts import HEAD, MOST_COUNTED, Found, Labeler, Labels

# A label goes with its document, whichever release deletes that.
SCHEMA = """
CREATE TABLE IF NOT EXISTS labels (
    label TEXT, place TEXT, key TEXT REFERENCES documents ON DELETE CASCADE,
    PRIMARY KEY (label, place, key)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS labels_by_key ON labels (key);
CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY);
"""
FIND = """
SELECT place, key FROM labels WHERE label = ? AND (place, key) {0} (?, ?)
    ORDER BY place {1}, key {1} LIMIT ?
"""
COUNT = f"SELECT count(*) FROM (SELECT 1 FROM labels WHERE label = ? LIMIT {MOST_COUNTED})"
LABELLED_AT_ONCE = 500
UNLABELLED = f"""
SELECT key, CASE WHEN NOT EXISTS (SELECT 1 FROM labels WHERE labels.key = documents.key) THEN
    (SELECT CAST(value AS BLOB) FROM fields
        WHERE fields.key = documents.key AND field = '{HEAD}') END
    FROM documents WHERE key > ? ORDER BY key LIMIT {LABELLED_AT_ONCE}
"""
IS_MIGRATED = "SELECT 1 FROM migrations WHERE name = 'labels'"


def set_labels(db: sqlite3.Connection, key: str, labels: Labels | None) -> None:
    db.execute("DELETE FROM labels WHERE key = ?", (key,))
    if labels:
        tenant = key.partition(":")[0]
        rows = ((f"{tenant}:{name}", labels.place, key) for name in labels.names)
        db.executemany("INSERT INTO labels VALUES (?, ?, ?)", rows)


def label_some(labeler: Labeler, after: str, db: sqlite3.Connection) -> str | None:
    """Of those that lack labels. Returns the key to go on after, or None at the end."""
    rows = db.execute(UNLABELLED, (after,)).fetchall()
    for key, head in rows:
        if head and (labels := labeler(head)):
            set_labels(db, key, labels)
    if len(rows) == LABELLED_AT_ONCE:
        return str(rows[-1][0])
    db.execute("INSERT OR IGNORE INTO migrations VALUES ('labels')")
    return None


def find_query(
    tenant: str, label: str, after: Found | None, count: int, *, descending: bool
) -> tuple[str, list[object]]:
    place, name = after or Found("~" if descending else "", "")
    query = FIND.format(*(("<", "DESC") if descending else (">", "ASC")))
    return query, [f"{tenant}:{label}", place, f"{tenant}:{name}", count]
