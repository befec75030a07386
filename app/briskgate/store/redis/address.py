"""Redis's addresses, with the two forms that name several hosts."""

import re
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from redis.asyncio import BlockingConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from yarl import URL

SEVERAL = re.compile(r"(rediss?)\+(sentinel|cluster)://(.*@)?([^/?@]+)([^?]*)(\?.*)?")
USUAL_PORTS = {"sentinel": 26379, "cluster": 6379}
SENTINEL_SECONDS = 0.5  # for each, after which the next is asked


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Each new connection asks the sentinels for the primary."""


class Address(NamedTuple):
    url: str  # as redis-py takes it
    kind: str = ""  # "sentinel" or "cluster", if it says so
    hosts: tuple[tuple[str, int], ...] = ()
    service: str = ""  # the name under which the sentinels know the primary

    @classmethod
    def parse(cls, given: str) -> Self:
        """Raises ValueError."""
        if not (match := SEVERAL.fullmatch(given)):
            return cls(given)
        scheme, kind, user, listed, path, query = match.groups("")
        urls = [URL(f"redis://{each}") for each in listed.split(",")]
        hosts = tuple((each.host or "", each.port or USUAL_PORTS[kind]) for each in urls)
        service = ""
        if kind == "sentinel":
            service, _, database = path.removeprefix("/").partition("/")
            path = f"/{database}"
        if not all(host for host, _ in hosts) or (kind == "sentinel" and not service):
            raise ValueError("a host, or the primary's name, is missing")
        return cls(
            f"{scheme}://{user}{listed.partition(',')[0]}{path}{query}",
            kind,
            hosts,
            unquote(service),
        )

    def make_pool(self, **options: Any) -> BlockingConnectionPool:
        """The default pool fails a burst of calls where this one makes them take turns."""
        if self.kind != "sentinel":
            pool = BlockingConnectionPool.from_url(self.url, **options)
            pool.connection_class(**pool.connection_kwargs)  # checks the URL's options
            return pool
        given = {k: v for k, v in parse_url(self.url).items() if k not in ("host", "port")}
        tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
        if given.pop("connection_class", None):
            given["ssl"] = tls["ssl"] = True
        own = {name: given.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        own |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), SENTINEL_SECONDS)
        asking = tls | own | {"retry": Retry(NoBackoff(), 0)}
        sentinels = Sentinel(self.hosts, sentinel_kwargs=asking)
        pool = _SentinelPool(self.service, sentinels, **options, **given)  # type: ignore[no-untyped-call]
        pool.connection_class(**pool.connection_kwargs)
        return pool


async def close_sentinels(pool: object) -> None:
    for sentinel in pool.sentinel_manager.sentinels if isinstance(pool, _SentinelPool) else ():
        await sentinel.aclose()
