import pytest

from tests.support.redis_server import RedisServer, address, start_cluster, start_sentinel


@pytest.fixture(scope="module")
def topologies(tmp_path_factory):
    """The address of each kind of Redis, and its primaries. A cluster takes seconds to form."""
    servers = []

    def start(*options, **more):
        servers.append(RedisServer(tmp_path_factory.mktemp("redis"), *options, **more))
        return servers[-1]

    single = start()
    sentinel = start_sentinel(start, single, "sentinel down-after-milliseconds chats 60000")
    shards = start_cluster(start, 3)
    yield {
        "redis": (single.url, [single]),
        "sentinel": (address("sentinel", sentinel, path="/chats/3"), [single]),
        "cluster": (address("cluster", *shards), shards),
    }
    for server in servers:
        server.stop()


@pytest.fixture(params=["sqlite", "redis", "sentinel", "cluster"])
def store_url(request):
    """Of an empty Redis, or None for SQLite."""
    if request.param == "sqlite":
        return None
    url, primaries = request.getfixturevalue("topologies")[request.param]
    for primary in primaries:
        primary.call("FLUSHALL")
    return url
