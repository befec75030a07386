"""Counts the bytes of history that each tenant has in Redis."""

import asyncio
import contextlib
import logging
from typing import cast

from briskgate.store.contracts import StoreError
from briskgate.store.redis.connection import Connection
from briskgate.store.redis.size_account import size_account

log = logging.getLogger(__name__)

CALL_SECONDS = 2.0
RETRY_SECONDS = 10
SIZE = "#bytes"  # the field in which a document keeps its size

# A document that release 0.1.0 wrote has no such field.
DOCUMENT_SIZE = f"""
local function size_of(key)
  local size = tonumber(redis.call('HGET', key, '{SIZE}'))
  if size then return size end
  size = 0
  for _, field in ipairs(redis.call('HKEYS', key)) do
    size = size + #field + redis.call('HSTRLEN', key, field)
  end
  return size
end
"""
MEASURE = DOCUMENT_SIZE + "return {size_of(KEYS[1]), redis.call('PTTL', KEYS[1])}"

# Each tenant has an account of its documents. Each script starts by removing, so that a full Redis
# lets it run.
ACCOUNT = size_account("#total")
NOTE = """
local name, size, ttl = ARGV[1], ARGV[2], tonumber(ARGV[3])
forget(name)
if size ~= '0' then
  redis.call('ZADD', by_expiry, ttl > 0 and now + ttl or '+inf', name)
  redis.call('HSET', sizes, name, size)
  redis.call('HINCRBY', sizes, '#total', size)
end
"""
TOTAL = """
for _, name in ipairs(redis.call('ZRANGEBYSCORE', by_expiry, 0, now, 'LIMIT', 0, 1000)) do
  forget(name)
end
return tonumber(redis.call('HGET', sizes, '#total')) or 0
"""


class RedisSizes:
    """An account is in another slot than its documents, so it is written after them, and can miss
    a write. The document's next write corrects that, and so does the recount at each start."""

    def __init__(self, connection: Connection, prefix: str, documents_prefix: str) -> None:
        self._connection = connection
        self._redis = connection.client
        self._prefix = f"{prefix}history-bytes:"
        self._documents_prefix = documents_prefix
        self._measure = self._redis.register_script(MEASURE)
        self._note = self._redis.register_script(ACCOUNT + NOTE)
        self._total = self._redis.register_script(ACCOUNT + TOTAL)
        self._recounting: asyncio.Task[None] | None = None

    def start_recount(self) -> None:
        self._recounting = asyncio.create_task(self._recount_until_done())

    async def note(self, key: str, size: int, ttl_ms: int) -> None:
        """It never fails, since the document has been written."""
        with contextlib.suppress(StoreError):
            call = self._note(self._account(key.partition(":")[0]), [key, size, ttl_ms])
            await self._connection.within(CALL_SECONDS, call)

    async def total(self, tenant: str) -> int:
        call = self._total(self._account(tenant), [])
        return cast(int, await self._connection.within(CALL_SECONDS, call))

    async def close(self) -> None:
        if self._recounting:
            self._recounting.cancel()
            await asyncio.wait([self._recounting])

    def _account(self, tenant: str) -> list[str]:
        return [f"{self._prefix}{{{tenant}}}:{name}" for name in ("expiry", "sizes")]

    async def _recount_until_done(self) -> None:
        while True:
            try:
                return await self._connection.within(None, self._recount())
            except StoreError as error:
                log.debug("Cannot count the stored history yet. %s", error)
            await asyncio.sleep(RETRY_SECONDS)

    async def _recount(self) -> None:
        """Finds what was written or deleted while no quota was set. It makes one call at a time."""
        async for key in self._redis.scan_iter(f"{self._documents_prefix}*", count=1000):
            await self._count(key.decode().removeprefix(self._documents_prefix))
        async for account in self._redis.scan_iter(f"{self._prefix}*:expiry", count=1000):
            async for key, _ in self._redis.zscan_iter(account):
                await self._count(key.decode())

    async def _count(self, key: str) -> None:
        size, ttl_ms = await self._measure([self._documents_prefix + key], [])
        await self.note(key, size, ttl_ms)
