import asyncio
import contextlib
import sqlite3

import pytest

from briskgate.errors import StartupError
from briskgate.store.contracts import READ_BYTES, Document, Found, Labels, StoreError
from briskgate.store.redis.archive import RedisArchive
from briskgate.store.redis.connection import Connection
from briskgate.store.sqlite import database
from briskgate.store.sqlite.archive import ERASED_FIELDS, FILE_NAME, SqliteArchive
from tests.support.waiting import until


def unlabelled(_):
    return None


@pytest.fixture
async def open_archive(store_url, tmp_path):
    archives = []

    def open_archive(ttl=0, labeler=unlabelled):
        archives.append(
            RedisArchive(Connection(store_url), "", ttl, labeler)
            if store_url
            else SqliteArchive(tmp_path, ttl, labeler)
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
    brief, lasting = open_archive(1), open_archive()
    await brief.write("renewed", None, {"head": b"1", "a": b"A"})
    await lasting.write("renewed", b"1", {"head": b"2"})
    await brief.write("left", None, {"head": b"1", "a": b"A"})
    await until(lambda: brief.read("left", ["head"]), [None])
    assert await lasting.write("left", None, {"head": b"new"})
    assert [await brief.read(key, ["a"]) for key in ("left", "renewed")] == [[None], [b"A"]]


async def test_a_full_redis_takes_none_of_a_write(redis_server):
    archive = RedisArchive(Connection(redis_server.url), "", 0, unlabelled)
    await archive.write("k", None, {"head": b"1", "a": b"A"})
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreError, match="memory"):
        await archive.write("k", b"1", {"head": b"2", "a": None, "b": b"B"})
    with pytest.raises(StoreError, match="memory"):
        await archive.replace([Document("k", None, {"head": b"2"})])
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
            SqliteArchive(tmp_path, 0, unlabelled)
        assert path.read_bytes() == contents


async def test_a_read_ends_with_the_value_that_takes_it_past_its_bytes(open_archive):
    archive = open_archive()
    value = b"x" * (READ_BYTES // 2)
    await archive.write("k", None, {"head": b"1"} | dict.fromkeys("abcde", value))
    assert await archive.read("k", list("a?bcde")) == [value, None, value, value]
    assert await archive.read("k", list("de?")) == [value, value, None]


async def test_usage_follows_writes_deletions_and_expiry_for_each_tenant(open_archive):
    await open_archive().write("shop:old", None, {"head": b"1", "a": b"A" * 94})
    archive = open_archive()
    await archive.count_bytes()
    await until(
        lambda: archive.stored_bytes("shop"), 100
    )  # though it was written with no quota set

    await archive.write("shop:k", None, {"head": b"1", "a": b"A" * 94})
    await archive.write("shops:k", None, {"head": b"1"})
    await archive.write("shop:k", b"1", {"head": b"2", "a": b"A" * 44, "b": b"B" * 9})
    assert [await archive.stored_bytes(each) for each in ("shop", "shops", "other")] == [160, 5, 0]
    await archive.write("shop:k", b"2", {"head": b"3", "b": None})
    await archive.write("shop:old", b"1", {"head": None})
    assert await archive.stored_bytes("shop") == 50

    brief = open_archive(0.05)
    await brief.count_bytes()
    await brief.write("shop:k", b"3", {"head": b"4"})
    await asyncio.sleep(0.06)
    await brief.start()
    await until(lambda: archive.stored_bytes("shop"), 0)


async def test_a_restored_document_counts_towards_the_quota_at_once(open_archive):
    archive = open_archive()
    await archive.count_bytes()
    await archive.write("t:k", None, {"head": b"1", "old": b"x" * 50})
    await archive.replace([Document("t:k", None, {"head": b"2", "a": b"A" * 94})])
    assert await archive.read("t:k", ["old", "head"]) == [None, b"2"]
    assert await archive.stored_bytes("t") == 100


async def test_a_full_redis_still_deletes(redis_server):
    archive = RedisArchive(Connection(redis_server.url), "", 60, unlabelled)
    await archive.count_bytes()
    await archive.write("t:k", None, {"head": b"1", "a": b"A", "b": b"B"})
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    assert await archive.write("t:k", b"1", {"head": b"2", "a": None})
    assert await archive.read("t:k", ["head", "a", "b"]) == [b"2", None, b"B"]
    assert await archive.write("t:k", b"2", {"head": None})
    assert redis_server.call("KEYS", "history:*") == []
    assert await archive.stored_bytes("t") == 0
    await archive.close()


async def test_a_reader_of_the_file_holds_up_no_write_and_the_text_goes_when_it_does(
    tmp_path, monkeypatch
):
    async def is_on_disk():
        return any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())

    monkeypatch.setattr(database, "SCRUB_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(database, "WRITE_WAIT_MS", 600_000)  # a wait for the reader would hang
    archive = SqliteArchive(tmp_path, 0, unlabelled)
    await archive.write("k", None, {"head": b"1", "a": b"secret"})
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM fields").fetchall()
        async with asyncio.timeout(30):
            assert await archive.write("k", b"1", {"head": None})
            assert await archive.write("other", None, {"head": b"1"})
        assert await is_on_disk()
    await until(is_on_disk, False)
    await archive.close()


async def test_other_writes_go_on_while_a_long_document_is_erased(tmp_path):
    archive = SqliteArchive(tmp_path, 0, unlabelled)
    fields = dict.fromkeys(map(str, range(5 * ERASED_FIELDS)), b"x")
    await archive.write("long", None, {"head": b"1"} | fields)
    erasing = asyncio.create_task(archive.write("long", b"1", {"head": None}))
    await until(lambda: archive.read("long", ["head", "9"]), [None, None], pause=0)
    assert await archive.write("other", None, {"head": b"1"})
    assert not erasing.done()
    assert await erasing
    await archive.close()
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
        assert db.execute("SELECT key FROM fields").fetchall() == [("other",)]


async def test_labels_follow_heads_and_older_documents_gain_theirs(open_archive, monkeypatch):
    def labeler(head):
        place, *names = head.decode().split()
        return Labels(place, frozenset(names))

    async def names(label, after=None, **options):
        found = await archive.find("t", label, after, 10, **{"descending": False} | options)
        return [each.name for each in found]

    await open_archive().write("t:old", None, {"head": b"1 a"})
    archive = open_archive(labeler=labeler)
    await archive.start()
    await archive.labelled()
    await archive.write("t:new", None, {"head": b"2 a b"})
    await archive.write("u:new", None, {"head": b"3 a"})
    assert not await archive.write("t:new", None, {"head": b"4 c"})
    assert [await names(label) for label in "abc"] == [["old", "new"], ["new"], []]
    assert await names("a", Found("2", "new"), descending=True) == ["old"]
    await archive.write("t:new", b"2 a b", {"head": b"2 b c"})
    await archive.write("t:old", b"1 a", {"head": None})
    assert [await names(label) for label in "abc"] == [[], ["new"], ["new"]]

    monkeypatch.setattr("briskgate.store.redis.archive.SWEEP_SECONDS", 0.1)
    await open_archive(0.05, labeler).write("t:brief", None, {"head": b"5 d"})
    await open_archive(0.05, labeler).start()
    await until(lambda: names("d"), [])
