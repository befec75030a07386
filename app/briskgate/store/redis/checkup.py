"""Watches whether a Redis is up, and whether its setup could lose conversations."""

import asyncio
import logging
from typing import Any

from redis import AuthenticationError

from briskgate.errors import StartupError
from briskgate.settings.schema import MEGABYTE
from briskgate.store.contracts import StoreDownError, StoreError
from briskgate.store.redis.connection import Connection
from briskgate.tasks import cancel_all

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
        """A Redis that is wrongly set up stops the start. One that is down is checked later."""
        try:
            await self.check()
        except StoreDownError as error:
            flag = self._connection.flag
            if isinstance(error.__cause__, AuthenticationError):
                raise StartupError(f"Redis refused the user or password in {flag}.") from None
            log.warning("Starting without the Redis of %s. %s", flag, error)
        except StoreError as error:
            raise StartupError(str(error)) from None
        else:
            self.is_up = True
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        await cancel_all([self._watching])
        await self._connection.close()

    async def check(self) -> None:
        """Raises StoreError if it is down or could evict conversations, and logs lesser risks."""
        connection = self._connection
        shards = await _info_of_shards(connection, "default")
        if self._history_ttl is None:
            return
        await require_no_eviction(connection, has_expiry=bool(self._history_ttl))
        limits = [info.get("maxmemory", 0) for info in shards]
        if 0 < (limit := min(limits)) < 1.5 * self._cache_bytes:
            log.warning(
                "The Redis of %s has %.0f MB of maxmemory, and caches may take %.0f MB, leaving "
                "little for conversations. Lower --context-cache-mb and --response-cache-mb, or "
                "use --cache-redis-url.",
                *(connection.flag, limit / MEGABYTE, self._cache_bytes / MEGABYTE),
            )
        if any(info.get("aof_enabled") == info.get("connected_slaves") == 0 for info in shards):
            log.warning(
                "The Redis of %s has no append-only file and no replica, so a crash of it loses "
                "every turn since its last snapshot. Start it with --appendonly yes.",
                connection.flag,
            )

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
                if self.is_up and not is_checked:
                    log.error("%s", error)
                    is_checked = True
            else:
                self.is_up = True


async def require_no_eviction(connection: Connection, *, has_expiry: bool) -> None:
    """Raises StoreError unless every shard, when full, refuses writes and keeps what it has."""
    for info in await _info_of_shards(connection, "memory"):
        policy = info.get("maxmemory_policy", connection.stated_policy)
        if not policy:
            raise StoreError(
                f"The Redis of {connection.flag} does not say whether it evicts keys. Allow its "
                "user the INFO command, or add ?maxmemory_policy=noeviction to the URL if that is "
                "its policy."
            )
        spares_them = policy == "noeviction" or (policy.startswith("volatile") and not has_expiry)
        if not spares_them and info.get("maxmemory") != 0:
            raise StoreError(
                f"The Redis of {connection.flag} has maxmemory-policy {policy}, which can evict "
                "conversations. Set it to noeviction, or keep only the caches there, with "
                "--cache-redis-url."
            )


async def _info_of_shards(connection: Connection, section: str) -> list[dict[str, Any]]:
    """Hosted services bar CONFIG, and allow INFO. A Redis that bars that too has said nothing."""
    client = connection.client
    shards = await connection.within(CALL_SECONDS, client.shards())
    try:
        return [await connection.within(CALL_SECONDS, client.info_of(s, section)) for s in shards]
    except StoreDownError:
        raise
    except StoreError:
        return [{}]
