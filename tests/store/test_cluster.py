"""Redis Cluster, with real nodes."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from briskgate.gateway.history.labels import labels_of
from briskgate.store.contracts import StoreError
from briskgate.store.redis.archive import RedisArchive
from briskgate.store.redis.connection import Connection
from tests.support import redis_server
from tests.support.server import REGENERATE, text
from tests.support.waiting import eventually

LONG = "long enough for its KV to be looked up and saved, "


@pytest.fixture
def start_cluster(start_redis):
    return partial(redis_server.start_cluster, start_redis)


def test_history_caches_and_backups_span_the_shards(replica, start_cluster, briskgate):
    nodes = start_cluster(3)
    nodes[1].call("HSET", "briskgate:history:old:0", "head", "{}")
    flags = ("--history-quota-mb", 1, "--requests-per-minute", 6000)
    server = replica("--redis-url", nodes[0].url, *flags)

    def turn(n):
        return text(server.chat(f"{n} {LONG}", conversation=f"c{n}", user=f"user{n % 2}"))

    with ThreadPoolExecutor(30) as pool:
        assert list(pool.map(turn, range(30))) == [f"{n} {LONG}" for n in range(30)]
    assert all(node.call("KEYS", "briskgate:history:default:*") for node in nodes)
    eventually(lambda: nodes[1].call("HGET", "briskgate:history:old:0", "#bytes") == b"6")

    def has_saved_blocks():  # the burst may have opened a cache's breaker for a moment
        server.chat(LONG, REGENERATE)
        return server.metric("context_cache_blocks_total", event="saved")

    eventually(has_saved_blocks)
    eventually(lambda: server.chat(LONG).headers["x-cache"] == "HIT")
    server.http.delete("/v1/cache").raise_for_status()
    assert server.chat(LONG).headers["x-cache"] == "MISS"
    server.http.delete("/v1/users/user0").raise_for_status()
    listed = server.http.get("/v1/conversations?limit=100").json()["data"]
    assert {each["id"] for each in listed} == {f"c{n}" for n in range(1, 30, 2)}
    server.http.get("/v1/usage").raise_for_status()
    assert "Redis: " not in server.log  # which starts every failure but a time limit

    assert "16 histories and 1 rows" in briskgate("backup", "a", "--redis-url", nodes[2].url).out
    for node in nodes:
        node.call("FLUSHALL")
        node.call("SCRIPT", "FLUSH")
    assert "16 histories and 1 rows" in briskgate("restore", "a", "--redis-url", nodes[1].url).out
    assert server.http.get("/v1/conversations?limit=100").json()["data"] == listed
    assert text(server.chat("<recite>", conversation="c7")) == f"7 {LONG}|7 {LONG}|"

    nodes[0].call("CLUSTER", "SETSLOT", 0, "MIGRATING", nodes[1].call("CLUSTER", "MYID"))
    with pytest.raises(SystemExit, match="is moving slots"):
        briskgate("backup", "moving", "--redis-url", nodes[2].url)
    nodes[0].call("CLUSTER", "SETSLOT", 0, "STABLE")

    nodes[2].call("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(SystemExit, match="can evict conversations"):
        briskgate("restore", "a", "--overwrite", "--redis-url", nodes[0].url)
    (alone,) = start_cluster(1)
    assert "16 histories" in briskgate("restore", "a", "--redis-url", alone.url).out
    assert "16 histories" in briskgate("backup", "b", "--redis-url", alone.url).out


async def test_an_export_fails_if_a_slot_has_moved_under_it(start_cluster):
    nodes = start_cluster(2)
    nodes[0].call("HSET", "briskgate:history:t:{b}", "head", "{}")  # which is in slot 3300
    connection = Connection(nodes[0].url)
    documents = RedisArchive(connection, "briskgate:", 0, labels_of).export()
    assert (await anext(documents)).key == "t:{b}"
    for node in reversed(nodes):
        node.call("CLUSTER", "SETSLOT", 0, "NODE", nodes[1].call("CLUSTER", "MYID"))
    with pytest.raises(StoreError, match="is moving slots"):
        await anext(documents)
    await connection.close()
