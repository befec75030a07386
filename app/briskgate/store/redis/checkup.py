"""Looks at how a Redis is set up, and says what could cost users their conversations."""

import asyncio
import logging
from typing import Any

from redis import AuthenticationError

from briskgate.errors import StartupError
from briskgate.settings import MEGABYTE
from briskgate.store.contracts import StoreDownError, StoreError
from briskgate.store.redis.connection import Connection

log = logging.getLogger(__name__)

CALL_SECONDS = 2.0
RETRY_SECONDS = 5.0


class Checkup:
    """`history_ttl` is None for a Redis that holds only caches."""

    def __init__(self, connection: Connection, history_ttl: float | None, cache_bytes: int) -> None:
        self._connection, self._history_ttl = connection, history_ttl
        self._cache_bytes = cache_bytes
        self._retrying: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """A wrong password stops the start. A Redis that is down is checked once it is up."""
        try:
            await self._check()
        except StoreDownError as error:
            flag = self._connection.flag
            if isinstance(error.__cause__, AuthenticationError):
                raise StartupError(f"Redis refused the user or password in {flag}.") from None
            log.warning("Starting without the Redis of %s. %s", flag, error)
            self._retrying = asyncio.create_task(self._retry())

    async def close(self) -> None:
        if self._retrying:
            self._retrying.cancel()
            await asyncio.wait([self._retrying])
        await self._connection.close()

    async def _retry(self) -> None:
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            try:
                return await self._check()
            except StoreDownError:
                continue

    async def _check(self) -> None:
        try:  # hosted services bar CONFIG, and allow INFO
            info = await self._connection.within(CALL_SECONDS, self._connection.client.info())
        except StoreDownError:
            raise
        except StoreError as error:
            log.warning("Cannot check how %s evicts keys. %s", self._connection.flag, error)
            return
        for risk in self._risks(info):
            log.warning("The Redis of %s %s", self._connection.flag, risk)

    def _risks(self, info: dict[str, Any]) -> list[str]:
        risks = []
        if info.get("cluster_enabled"):
            risks.append("is in a cluster. Calls for keys on its other shards will fail.")
        if self._history_ttl is None:
            return risks
        policy = str(info.get("maxmemory_policy", "noeviction"))
        if policy.startswith("allkeys") or (policy.startswith("volatile") and self._history_ttl):
            risks.append(
                f"has maxmemory-policy {policy}, which can evict conversations. Set it to "
                "noeviction, and give the caches their own Redis with --cache-redis-url."
            )
        if 0 < (limit := info.get("maxmemory", 0)) < 1.5 * self._cache_bytes:
            risks.append(
                f"has {limit / MEGABYTE:.0f} MB of maxmemory, and caches may take "
                f"{self._cache_bytes / MEGABYTE:.0f} MB, leaving little for conversations. Lower "
                "--context-cache-mb and --response-cache-mb, or use --cache-redis-url."
            )
        return risks
