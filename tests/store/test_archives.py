import asyncio
import contextlib
import sqlite3

import pytest

from briskgate.errors import StartupError
from briskgate.store.contracts import StoreError
from briskgate.store.redis.archive import RedisArchive
from briskgate.store.redis.connection import Connection
from briskgate.store.sqlite.archive import FILE_NAME, SqliteArchive


@pytest.fixture(params=["sqlite", "redis"])
async def open_archive(request, tmp_path):
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    archives = []

    def open_archive(ttl=0):
        archives.append(
            RedisArchive(Connection(url), "", ttl) if url else SqliteArchive(tmp_path, ttl)
        )
        return archives[-1]

    yield open_archive
    for archive in archives:
        await archive.close()


async def test_a_write_needs_the_current_head(open_archive):
    one, other = open_archive(), open_archive()
    assert await one.write("k", None, {"head": b"1", "a": b"A", "b": b"B"})
    assert not await other.write("k", None, {"head": b"2", "a": b"lost"})
    assert await other.write("k", b"1", {"head": b"3", "b": None, "c": b"C"})
    assert not await one.write("k", b"1", {"head": None})
    assert await one.read("k", ["head", "a", "b", "c"]) == [b"3", b"A", None, b"C"]
    assert await one.write("k", b"3", {"head": None})
    assert await other.read("k", ["head", "a", "c"]) == [None] * 3


async def test_one_of_many_racing_writers_wins(open_archive):
    archives = [open_archive(), open_archive()]
    writes = (archives[n % 2].write("k", None, {"head": b"%d" % n}) for n in range(20))
    assert sum(await asyncio.gather(*writes)) == 1


async def test_a_document_expires_whole_counting_from_its_last_write(open_archive):
    brief, lasting = open_archive(0.2), open_archive()
    for key in ("left", "renewed"):
        await brief.write(key, None, {"head": b"1", "a": b"A"})
    await lasting.write("renewed", b"1", {"head": b"2"})
    await asyncio.sleep(0.3)
    assert await lasting.write("left", None, {"head": b"new"})
    assert [await brief.read(key, ["a"]) for key in ("left", "renewed")] == [[None], [b"A"]]


async def test_a_full_redis_takes_none_of_a_write(redis_server):
    archive = RedisArchive(Connection(redis_server.url), "", 0)
    await archive.write("k", None, {"head": b"1", "a": b"A"})
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreError, match="memory"):
        await archive.write("k", b"1", {"head": b"2", "a": None, "b": b"B"})
    assert await archive.read("k", ["head", "a", "b"]) == [b"1", b"A", None]
    assert await archive.write("k", b"1", {"head": None})
    await archive.close()


def test_a_file_that_cannot_be_read_is_left_as_it_is(tmp_path):
    path = tmp_path / FILE_NAME
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    for contents, words in ((path.read_bytes(), "has format 2"), (b"damaged" * 100, "Cannot open")):
        path.write_bytes(contents)
        with pytest.raises(StartupError, match=words):
            SqliteArchive(tmp_path, 0)
        assert path.read_bytes() == contents
