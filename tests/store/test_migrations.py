"""What 0.1.0 and 0.2.0 stored is brought up to date once."""

import asyncio
import contextlib
import sqlite3

import pytest

from briskgate.store.contracts import Labels, StoreError
from briskgate.store.redis import migration as on_redis
from briskgate.store.redis.archive import RedisArchive
from briskgate.store.redis.connection import Connection
from briskgate.store.sqlite import migration as on_sqlite
from briskgate.store.sqlite.archive import FILE_NAME, SqliteArchive
from tests.support.waiting import until

HEADS = {f"t:{n:03}": b"%03d" % n for n in range(100)}
BYTES = len("head") + 3 + len("a") + 92  # of each


class Replica:
    """An archive that notes which heads it has labelled, and can fail after so many."""

    def __init__(self, place, most=None):
        self.heads = set()
        self.has_failed = False
        self._most = most
        if isinstance(place, str):
            self.archive = RedisArchive(Connection(place), "", 0, self._label)
        else:
            self.archive = SqliteArchive(place, 0, self._label)

    def _label(self, head):
        if len(self.heads) == self._most:
            self.has_failed = True
            raise StoreError("interrupted")
        self.heads.add(head)
        return Labels(head.decode(), frozenset("a"))

    async def migrate(self):
        await self.archive.count_bytes()
        await self.archive.start()
        await self.archive._migration._is_finished.wait()

    async def state(self):
        found = await self.archive.find("t", "a", None, 1000, descending=False)
        return [f"t:{each.name}" for each in found], await self.archive.stored_bytes("t")


def store_as_the_first_release(place, redis_server):
    if redis_server:
        for key, head in HEADS.items():
            redis_server.call("HSET", f"history:{key}", "head", head, "a", "A" * 92)
        return
    with contextlib.closing(sqlite3.connect(place / FILE_NAME)) as db, db:
        db.execute("CREATE TABLE documents (key TEXT PRIMARY KEY, expires REAL NOT NULL)")
        db.execute("CREATE TABLE fields (key TEXT, field TEXT, value, PRIMARY KEY (key, field))")
        for key, head in HEADS.items():
            db.execute("INSERT INTO documents VALUES (?, 1e999)", (key,))
            rows = [(key, "head", head), (key, "a", b"A" * 92)]
            db.executemany("INSERT INTO fields VALUES (?, ?, ?)", rows)


@pytest.fixture(params=["sqlite", "redis"])
async def open_replica(request, tmp_path, monkeypatch):
    redis_server = request.getfixturevalue("redis_server") if request.param == "redis" else None
    place = redis_server.url if redis_server else tmp_path
    store_as_the_first_release(place, redis_server)
    for module in (on_redis, on_sqlite):
        monkeypatch.setattr(module, "PAGE", 10)
    replicas = []

    def open_replica(most=None):
        replicas.append(Replica(place, most))
        return replicas[-1]

    yield open_replica
    for replica in replicas:
        await replica.archive.close()


on_redis_only = pytest.mark.parametrize("open_replica", ["redis"], indirect=True)


async def test_an_interrupted_migration_goes_on_where_it_stopped(open_replica):
    first = open_replica(most=60)
    await first.archive.start()

    async def has_failed():
        return first.has_failed

    await until(has_failed, True)
    second = open_replica()
    await second.migrate()
    assert await second.state() == (list(HEADS), 100 * BYTES)
    assert 40 <= len(second.heads) <= 65


async def test_replicas_migrate_together_among_writes_and_a_later_start_reads_nothing(open_replica):
    writer = open_replica().archive
    assert await writer.write("t:000", b"000", {"head": b"00.", "a": None})

    async def write():
        for key, head in list(HEADS.items())[50:]:
            assert await writer.write(key, head, {"head": None})

    await asyncio.gather(write(), *(open_replica().migrate() for _ in range(3)))
    later = open_replica()
    await later.migrate()
    assert await later.state() == (list(HEADS)[:50], 50 * BYTES - 93)
    assert later.heads <= {b"00."}  # a sweep of Redis may look at what was just written


@on_redis_only
async def test_redis_is_scanned_only_after_an_older_release_has_run(open_replica, redis_server):
    await open_replica().migrate()
    redis_server.call("CONFIG", "RESETSTAT")
    await open_replica().migrate()
    assert not [name for name in redis_server.call("INFO", "commandstats") if "scan" in name]

    # As 0.2.0 starts, then deletes one with no quota set, and restores another.
    redis_server.call("SET", "history-index:v1:migrated", 1)
    redis_server.call("DEL", "history:t:000")
    redis_server.call("HSET", "history:t:new", "head", "new")
    replica = open_replica()
    await replica.migrate()
    assert await replica.archive.stored_bytes("t") == 99 * BYTES + len("headnew")


@on_redis_only
async def test_an_account_that_missed_a_deletion_is_corrected(
    open_replica, redis_server, monkeypatch
):
    monkeypatch.setattr("briskgate.store.redis.archive.SWEEP_SECONDS", 0.02)
    replica = open_replica()
    await replica.migrate()
    redis_server.call("DEL", "history:t:000")
    await until(lambda: replica.archive.stored_bytes("t"), 99 * BYTES)
