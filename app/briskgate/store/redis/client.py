"""A client of redis-py's that finds out for itself whether its address belongs to a cluster."""

import asyncio
import contextlib
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.client import Pipeline
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from briskgate.hashing import digest
from briskgate.store.redis.address import Address, close_sentinels

CONNECTIONS = 16
CLUSTER_RETRIES = 3
SLOTS = 16384
Shard = ClusterNode | None  # None is the whole of a Redis that has no shards


class Client(Redis):
    """Redis may be down when this is made, so it is the first call that asks about a cluster.

    To work on one, each command, script and transaction must keep to the keys of one slot.
    """

    def __init__(self, url: str) -> None:
        # The one retry replaces a pooled connection that a restart of Redis has closed.
        self._address = Address.parse(url)
        retry = Retry(NoBackoff(), 1)
        pool = self._address.make_pool(
            max_connections=CONNECTIONS, retry=retry, socket_timeout=None
        )
        super().__init__(connection_pool=pool)
        self.may_have_shards = True  # which the next call finds out
        self.cluster_turns = asyncio.Semaphore(CONNECTIONS)  # a cluster's pools do not wait
        self._cluster: RedisCluster | None = None

    async def cluster_client(self) -> RedisCluster | None:
        """A cluster of one node needs no client of its own, and may be behind any address."""
        if self.may_have_shards and not self._cluster:
            self.may_have_shards = self._address.kind == "cluster" or await self._count_nodes() > 1
            if self.may_have_shards and not self._cluster:
                retry = Retry(NoBackoff(), CLUSTER_RETRIES)
                self._cluster = RedisCluster.from_url(
                    self._address.url,
                    startup_nodes=[ClusterNode(*each) for each in self._address.hosts],
                    retry=retry,
                    socket_timeout=None,
                )
        return await self._cluster.initialize() if self._cluster else None

    async def _count_nodes(self) -> int:
        with contextlib.suppress(exceptions.ResponseError):  # as any other Redis answers
            info = await super().execute_command("CLUSTER INFO")  # type: ignore[no-untyped-call]
            return int(info.get("cluster_known_nodes", 1))
        return 1

    async def shards(self) -> list[Shard]:
        cluster = await self.cluster_client()
        return [*cluster.get_primaries()] if cluster else [None]

    async def layout(self) -> str | None:
        """Changes whenever a slot moves, and is None while one does. A scan of the shards can miss
        keys unless this is the same before and after it."""
        owners = []
        for shard in filter(None, await self.shards()):
            nodes = await self.execute_command("CLUSTER NODES", target_nodes=shard)
            owners += [node for node in nodes.values() if "myself" in node["flags"]]
        slots = sum(int(run[-1]) - int(run[0]) + 1 for node in owners for run in node["slots"])
        if owners and (slots != SLOTS or any(node["migrations"] for node in owners)):
            return None
        return "".join(sorted(digest(n["node_id"], n["epoch"], n["slots"]) for n in owners))

    async def info_of(self, shard: Shard, section: str) -> dict[str, Any]:
        options = {"target_nodes": shard} if shard else {}
        return dict(await self.execute_command("INFO", section, **options))

    async def scan_shard(
        self, shard: Shard, cursor: int, pattern: str, count: int
    ) -> tuple[int, list[bytes]]:
        options: dict[str, Any] = {"target_nodes": shard} if shard else {}
        cursor, keys = await self.scan(cursor, pattern, count, **options)
        return cursor, [key if isinstance(key, bytes) else key.encode() for key in keys]

    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        if not (cluster := await self.cluster_client()):
            return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
        async with self.cluster_turns:
            if arguments[0] != "SCAN":
                return await cluster.execute_command(*arguments, **options)
            # A cursor belongs to one shard: the one given, or that of the pattern's hash tag.
            shard = options.get("target_nodes") or _shard_of_pattern(cluster, arguments[3])
            cursors, keys = await cluster.execute_command(*arguments, target_nodes=shard)
            return cursors[shard.name], keys

    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _Pipeline(self, transaction)

    async def aclose(self, close_connection_pool: bool | None = True) -> None:
        if self._cluster:
            await self._cluster.aclose()
        await super().aclose(close_connection_pool)
        await close_sentinels(self.connection_pool)


class _Pipeline(Pipeline):
    def __init__(self, client: Client, transaction: bool) -> None:
        super().__init__(client.connection_pool, client.response_callbacks, transaction, None)
        self._client = client

    async def execute(self, raise_on_error: bool = True) -> list[Any]:
        if not (cluster := await self._client.cluster_client()):
            async with self:  # or a failure to load its scripts would keep the connection
                return await super().execute(raise_on_error)
        # A cluster's pipeline does not load a script that a shard lacks, so each is sent whole.
        sources = {script.sha: script.script for script in self.scripts}
        pipeline = cluster.pipeline(self.is_transaction)
        for (name, *arguments), options in self.command_stack:
            if name == "EVALSHA":
                pipeline.execute_command("EVAL", sources[str(arguments[0])], *arguments[1:])
            else:
                pipeline.execute_command(name, *arguments, **options)
        await self.reset()  # type: ignore[no-untyped-call]
        async with self._client.cluster_turns:
            return await pipeline.execute(raise_on_error)


def _shard_of_pattern(cluster: RedisCluster, pattern: str) -> ClusterNode:
    if "{" not in pattern or not (shard := cluster.get_node_from_key(pattern)):
        raise ValueError(f"The keys that match {pattern} can be on any shard. Use scan_shard.")
    return shard
