"""Calls to one Redis, each within a time limit, failing only with StoreError."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from briskgate.errors import StartupError
from briskgate.store.contracts import StoreDownError, StoreError

CONNECTIONS = 16
Result = TypeVar("Result")


class Connection:
    def __init__(self, url: str, flag: str = "--redis-url") -> None:
        try:
            # The one retry replaces a pooled connection that a restart of Redis has closed.
            # The default pool fails a burst of calls where this one makes them take turns.
            self._pool = BlockingConnectionPool.from_url(
                url, max_connections=CONNECTIONS, retry=Retry(NoBackoff(), 1), socket_timeout=None
            )
            self._pool.connection_class(**self._pool.connection_kwargs)  # checks the URL's options
        except (ValueError, TypeError, exceptions.RedisError):  # may quote the password
            raise StartupError(
                f"{flag} should look like redis://host:6379/0 or rediss://user:password@host, "
                "with special characters percent-encoded and only redis-py's options after a ?."
            ) from None
        self.client = Redis.from_pool(self._pool)
        self.flag = flag

    async def within(self, seconds: float | None, call: Awaitable[Result]) -> Result:
        try:
            async with asyncio.timeout(seconds):
                return await call
        except TimeoutError:
            raise StoreDownError(f"Redis did not answer within {seconds} s.") from None
        except (exceptions.ConnectionError, exceptions.TimeoutError, OSError) as error:
            raise StoreDownError(f"Redis: {error}") from error
        except exceptions.RedisError as error:
            if isinstance(error, exceptions.ReadOnlyError):  # a failover has moved the primary
                await self._pool.disconnect(inuse_connections=False)
            raise StoreError(f"Redis: {error}") from error

    async def close(self) -> None:
        await self.client.aclose()
