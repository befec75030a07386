"""Watches whether a Redis is up, and says what in its setup could lose conversations."""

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
PING_SECONDS = 2.0


class Checkup:
    """`history_ttl` is None for a Redis that holds only caches."""

    def __init__(self, connection: Connection, history_ttl: float | None, cache_bytes: int) -> None:
        self._connection = connection
        self._history_ttl = history_ttl
        self._cache_bytes = cache_bytes
        self.is_up = False
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """A wrong password stops the start. A Redis that is down is checked once it is up."""
        try:
            await self.check()
        except StoreDownError as error:
            flag = self._connection.flag
            if isinstance(error.__cause__, AuthenticationError):
                raise StartupError(f"Redis refused the user or password in {flag}.") from None
            log.warning("Starting without the Redis of %s. %s", flag, error)
        else:
            self.is_up = True
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self._connection.close()

    async def _watch(self) -> None:
        """Or an outage would show only once a request had met it."""
        connection = self._connection
        is_checked = self.is_up
        while True:
            await asyncio.sleep(PING_SECONDS)
            try:
                if not is_checked:
                    await self.check()
                    is_checked = True
                await connection.within(CALL_SECONDS, connection.client.ping())
            except StoreError as error:  # a refusal is an answer
                self.is_up = not isinstance(error, StoreDownError)
            else:
                self.is_up = True

    async def check(self) -> None:
        """Logs its risks, or raises StoreDownError."""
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
