import asyncio

import pytest
import redis

from briskgate.errors import StartupError
from briskgate.store.redis import RedisStore
from briskgate.store.sqlite import FILE_NAME, SqliteStore

BUDGET = 1000


@pytest.fixture(params=["sqlite", "redis"])
async def open_store(request, tmp_path):
    """Each call opens the same store again, as a restart or a second replica would."""
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    stores = []

    def open_store():
        stores.append(RedisStore(url, BUDGET) if url else SqliteStore(tmp_path, BUDGET))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


async def kept(store, keys):
    return [key for key in keys if await store.get(key) is not None]


async def test_bytes_come_back_whole_from_another_connection(open_store):
    await open_store().put("a key: ü", bytes(range(256)), 60)
    other = open_store()
    assert await other.get("a key: ü") == bytes(range(256))
    assert await other.get("another") is None


async def test_entries_expire_and_give_their_room_back(open_store):
    store = open_store()
    await store.put("lasting", bytes(400), 60)
    await store.put("brief", bytes(400), 0.05)
    await asyncio.sleep(0.1)
    assert await store.get("brief") is None
    await store.put("new", bytes(600), 30)
    assert await kept(store, ["lasting", "new"]) == ["lasting", "new"]


async def test_writers_share_one_budget_and_the_oldest_go(open_store):
    stores, keys = [open_store(), open_store()], [str(n) for n in range(10)]
    for n, key in enumerate(keys):
        await stores[n % 2].put(key, bytes(300), 60)
    assert await kept(stores[0], keys) == keys[-3:]


async def test_concurrent_writes_keep_the_budget(open_store):
    stores, keys = [open_store(), open_store()], [str(n) for n in range(40)]
    await asyncio.gather(*(stores[int(key) % 2].put(key, bytes(100), 60) for key in keys))
    assert len(await kept(stores[0], keys)) == 10


async def test_a_burst_of_reads_all_succeed(open_store):
    store = open_store()
    await store.put("popular", b"1", 60)
    assert await asyncio.gather(*(store.get("popular") for _ in range(150))) == [b"1"] * 150


async def test_a_rewrite_counts_once_and_an_oversized_value_evicts_nothing(open_store):
    store = open_store()
    await store.put("other", bytes(500), 60)
    for n in range(5):
        await store.put("same", bytes([n]) * 500, 60)
    await store.put("huge", bytes(BUDGET + 1), 60)
    assert await kept(store, ["other", "huge"]) == ["other"]
    assert await store.get("same") == b"\4" * 500


async def test_redis_keys_all_expire_and_others_are_left_alone(redis_server):
    store = RedisStore(redis_server.url, BUDGET)
    with redis.Redis.from_url(redis_server.url) as client:
        client.set("theirs", bytes(5000))
        for n in range(5):
            await store.put(str(n), bytes(400), 60)
        assert [key for key in client.scan_iter() if client.ttl(key) < 0] == [b"theirs"]
    await store.close()


async def test_a_damaged_sqlite_file_starts_again_empty(tmp_path, caplog):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)
    store = SqliteStore(tmp_path, BUDGET)
    await store.put("a", b"1", 60)
    assert await store.get("a") == b"1"
    assert "damaged" in caplog.text
    await store.close()


def test_a_bad_redis_url_is_not_quoted():
    with pytest.raises(StartupError, match="should look like") as raised:
        RedisStore("redis://user:secret/@host", BUDGET)
    assert "secret" not in str(raised.value)
