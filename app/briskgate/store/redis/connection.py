"""Calls to one Redis, each within a time limit, failing only with StoreError."""

import asyncio
import re
from collections.abc import Awaitable
from typing import TypeVar

from redis import exceptions

from briskgate.errors import StartupError
from briskgate.store.contracts import StoreDownError, StoreError
from briskgate.store.redis.client import Client

# The one option of a URL that is ours, and not redis-py's.
STATED_POLICY = re.compile(r"(?<=[?&])maxmemory_policy=([a-z-]+)(&|$)")
OUTAGES = (
    *(exceptions.ConnectionError, exceptions.TimeoutError, OSError),
    *(exceptions.RedisClusterException, exceptions.ClusterError),
)
LAYOUT_SECONDS = 5.0
Result = TypeVar("Result")


class Connection:
    def __init__(self, url: str, flag: str = "--redis-url") -> None:
        stated = STATED_POLICY.search(url)
        self.stated_policy = stated[1] if stated else None  # for a Redis that does not say its own
        self.flag = flag
        try:
            self.client = Client(STATED_POLICY.sub("", url))
        except (ValueError, TypeError, exceptions.RedisError):  # may quote the password
            raise StartupError(
                f"{flag} should look like redis://host:6379/0, rediss://user:password@host, "
                "redis+sentinel://host1,host2/NAME or redis+cluster://host1,host2, "
                "with special characters percent-encoded and only redis-py's options after a ?."
            ) from None

    async def within(self, seconds: float | None, call: Awaitable[Result]) -> Result:
        try:
            async with asyncio.timeout(seconds):
                return await call
        except TimeoutError:
            raise StoreDownError(f"Redis did not answer within {seconds} s.") from None
        except OUTAGES as error:
            raise StoreDownError(f"Redis: {error}") from error
        except exceptions.RedisError as error:
            if isinstance(error, exceptions.ReadOnlyError):  # a failover has moved the primary
                await self.client.connection_pool.disconnect(inuse_connections=False)
            if isinstance(error, exceptions.AskError):  # a cluster of one node has grown
                self.client.may_have_shards = True
            raise StoreError(f"Redis: {error}") from error

    async def settled_layout(self, before: str | None = None) -> str:
        """Raises StoreError if a cluster's slots are moving, or have moved since `before`."""
        layout = await self.within(LAYOUT_SECONDS, self.client.layout())
        if layout is None or before not in (None, layout):
            raise StoreError(
                "The cluster is moving slots, so a scan could miss conversations. Try again once "
                "it has finished."
            )
        return layout

    async def close(self) -> None:
        await self.client.aclose()
