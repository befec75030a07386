import asyncio

import pytest
import redis

from briskgate.errors import StartupError
from briskgate.store.redis.cache import RedisCache
from briskgate.store.redis.connection import Connection
from briskgate.store.sqlite.cache import FILE_NAME, SqliteCache
from tests.support.waiting import until

BUDGET = 1000


def on_redis(url, ttl=60):
    return RedisCache(Connection(url), "test:", "cache", BUDGET, ttl)


@pytest.fixture
async def open_store(store_url, tmp_path, monkeypatch):
    """Each call opens the same store again, as a restart or a second replica would."""
    monkeypatch.setattr("briskgate.store.redis.cache.READ_SECONDS", 30)  # for a busy machine
    stores = []

    def open_store(ttl=60):
        stores.append(on_redis(store_url, ttl) if store_url else SqliteCache(tmp_path, BUDGET, ttl))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


async def kept(store, keys):
    return [key for key in keys if await store.get(key) is not None]


async def test_bytes_come_back_whole_from_another_connection(open_store):
    await open_store().put("a key: ü", bytes(range(256)))
    other = open_store()
    assert await other.get("a key: ü") == bytes(range(256))
    assert await other.get("another") is None


async def test_entries_expire_and_give_their_room_back(open_store):
    store = open_store()
    await store.put("lasting", bytes(400))
    await open_store(0.05).put("brief", bytes(400))
    await asyncio.sleep(0.1)
    assert await store.get("brief") is None
    await open_store(30).put("new", bytes(600))
    assert await kept(store, ["lasting", "new"]) == ["lasting", "new"]


async def test_writers_share_one_budget_and_the_oldest_go(open_store):
    stores, keys = [open_store(), open_store()], [str(n) for n in range(10)]
    for n, key in enumerate(keys):
        await stores[n % 2].put(key, bytes(300))
    assert await kept(stores[0], keys) == keys[-3:]


async def test_concurrent_writes_keep_the_budget(open_store):
    stores, keys = [open_store(), open_store()], [str(n) for n in range(40)]
    await asyncio.gather(*(stores[int(key) % 2].put(key, bytes(100)) for key in keys))
    assert len(await kept(stores[0], keys)) == 10


async def test_a_burst_of_reads_all_succeed(open_store):
    store = open_store()
    await store.put("popular", b"1")
    assert await asyncio.gather(*(store.get("popular") for _ in range(150))) == [b"1"] * 150


async def test_a_rewrite_counts_once_and_an_oversized_value_evicts_nothing(open_store):
    store = open_store()
    await store.put("other", bytes(500))
    for n in range(5):
        await store.put("same", bytes([n]) * 500)
    await store.put("huge", bytes(BUDGET + 1))
    assert await kept(store, ["other", "huge"]) == ["other"]
    assert await store.get("same") == b"\4" * 500


async def test_redis_keys_all_expire_and_others_are_left_alone(redis_server):
    store = on_redis(redis_server.url)
    with redis.Redis.from_url(redis_server.url) as client:
        client.set("theirs", bytes(5000))
        for n in range(5):
            await store.put(str(n), bytes(400))
        assert [key for key in client.scan_iter() if client.ttl(key) < 0] == [b"theirs"]
    await store.close()


async def test_a_damaged_sqlite_file_starts_again_empty(tmp_path, caplog):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)
    store = SqliteCache(tmp_path, BUDGET, 60)
    await store.put("a", b"1")
    assert await store.get("a") == b"1"
    assert "damaged" in caplog.text
    await store.close()


async def test_what_is_dropped_or_purged_gives_its_room_back(open_store):
    store, keys = open_store(), ["a:1", "a:2", "ab:1", "b:1"]
    for key in keys:
        await store.put(key, bytes(250))
    assert await store.purge("a:*") == 2
    await store.drop(["b:1", "absent"])
    await store.put("new", bytes(750))
    assert await kept(store, [*keys, "new"]) == ["ab:1", "new"]


async def test_a_touched_chain_is_evicted_from_its_end(redis_server):
    store, chain = on_redis(redis_server.url), ["0", "1", "2", "3"]
    await store.put_many(dict.fromkeys([*chain, "other"], bytes(200)))
    assert await store.touch([*chain, "4"]) == [4]
    await store.put("new", bytes(600))
    assert await kept(store, [*chain, "other"]) == ["0", "1"]
    await store.close()


@pytest.mark.parametrize(
    "url", ["redis://user:secret/@host", "redis://:secret@host?sll=1", "secret"]
)
def test_a_bad_redis_url_is_not_quoted(url):
    with pytest.raises(StartupError, match="should look like") as raised:
        Connection(url)
    assert "secret" not in str(raised.value)


async def test_a_sqlite_file_damaged_past_its_header_is_replaced_while_in_use(tmp_path, caplog):
    store = SqliteCache(tmp_path, 2**20, 60)
    for n in range(50):
        await store.put(str(n), bytes(2000))
    await store.close()
    (path,) = tmp_path.glob("*.sqlite3")
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 4 * 4096)

    async def round_trip():
        await store.put("new", b"value")
        return await store.get("new")

    store = SqliteCache(tmp_path, 2**20, 60)
    assert await store.get("7") is None
    await until(round_trip, b"value")
    assert caplog.text.count("was damaged") == 1
    await store.close()
