"""A primary is killed while turns are being stored."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks.programs import free_port
from briskgate.errors import StartupError
from briskgate.store.redis.connection import Connection
from tests.support.redis_server import (
    QUICK_SYNC,
    address,
    is_in_sync,
    start_cluster,
    start_sentinel,
)
from tests.support.waiting import eventually

USERS = 6


def under_sentinel(start):
    primary = start(*QUICK_SYNC)
    standby = start("--replicaof", "127.0.0.1", primary.port)
    eventually(lambda: is_in_sync(standby))
    sentinel = start_sentinel(start, primary)
    eventually(lambda: "ok" in repr(sentinel.call("SENTINEL", "REPLICAS", "chats")))
    absent = SimpleNamespace(port=free_port())
    return address("sentinel", absent, sentinel, path="/chats"), primary, standby


def in_a_cluster(start):
    nodes = start_cluster(start, 3, replicas=True)
    for node in nodes:
        node.call("CONFIG", "SET", "cluster-node-timeout", 1500)
    return address("cluster", *nodes[:2]), nodes[0], nodes[3]


@pytest.mark.parametrize("arrange", [under_sentinel, in_a_cluster])
def test_only_what_had_not_been_replicated_can_be_lost(arrange, start_redis, front, fake):
    url, primary, standby = arrange(start_redis)
    server = front(fake().url, flags=("--redis-url", url))
    acknowledged = []
    statuses = set()
    has_ended = threading.Event()

    def talk(number):
        for turn in range(10**6):
            id_ = f"c{number}-{turn}"
            status = server.chat("hi", conversation=id_).status_code
            statuses.add(status)
            acknowledged.extend([id_] * (status == 200))
            if has_ended.wait(0.02):
                return

    with ThreadPoolExecutor(USERS) as pool:
        talking = pool.map(talk, range(USERS))
        try:
            eventually(lambda: len(acknowledged) > 30, 60)
            replicated = list(acknowledged)
            offset = primary.call("INFO", "replication")["master_repl_offset"]
            eventually(lambda: standby.call("INFO", "replication")["slave_repl_offset"] >= offset)
            primary.stop()
            eventually(lambda: standby.call("INFO", "replication")["role"] == "master", 90)
            time.sleep(0.2)
            resumed = len(acknowledged)
            before = standby.call("DBSIZE")
            eventually(lambda: standby.call("DBSIZE") > before + 20, 60)
        finally:
            has_ended.set()
        list(talking)

    assert statuses == {200, 503}
    for id_ in replicated + acknowledged[resumed:]:
        assert len(server.http.get(f"/v1/conversations/{id_}/items").json()["data"]) == 2


async def test_sentinels_can_have_a_password_of_their_own(start_redis):
    primary = start_redis("--requirepass", "p@ss")
    sentinel = start_sentinel(
        start_redis, primary, "sentinel auth-pass chats p@ss", "requirepass own"
    )
    url = f"redis+sentinel://:p%40ss@127.0.0.1:{sentinel.port}/chats?sentinel_password=own"
    connection = Connection(url)
    assert await connection.within(30, connection.client.ping())
    await connection.close()


@pytest.mark.parametrize(
    "url", ["redis+sentinel://a,b", "redis+sentinel://a,/x", "redis+cluster://a:b", "redis+x://a"]
)
def test_a_bad_address_is_refused_with_the_forms(url):
    with pytest.raises(StartupError, match="host1,host2/NAME"):
        Connection(url)
