"""Counts the bytes of history that each tenant has in Redis."""

from typing import cast

from briskgate.store.redis.connection import Connection
from briskgate.store.redis.size_account import size_account

CALL_SECONDS = 2.0
PAGE = 200
SIZE = "#bytes"  # the field in which a document keeps its size

# Each tenant has an account of its documents, which lasts as long as the last of them. Each script
# starts by removing, so that a full Redis lets it run.
ACCOUNT = f"""{size_account("#total")}
local function forget_expired(most)
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', by_expiry, 0, now, 'LIMIT', 0, most)) do
    forget(name)
  end
end
"""
NOTE = """
local name, size, ttl = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
forget(name)
forget_expired(10)
if size > 0 then
  redis.call('ZADD', by_expiry, ttl > 0 and now + ttl or '+inf', name)
  redis.call('HSET', sizes, name, ARGV[2])
  redis.call('HINCRBY', sizes, '#total', ARGV[2])
end
local last = redis.call('ZRANGE', by_expiry, -1, -1, 'WITHSCORES')[2] or 0
for _, key in ipairs(KEYS) do
  if last == 'inf' then redis.call('PERSIST', key)
  else redis.call('PEXPIREAT', key, math.ceil(last)) end
end
"""
TOTAL = """
forget_expired(1000)
return tonumber(redis.call('HGET', sizes, '#total')) or 0
"""


class RedisSizes:
    """An account is in another slot than its documents, so it is written after them, and can miss
    a write. The document's next write corrects that, and so does the audit."""

    def __init__(self, connection: Connection, prefix: str, documents_prefix: str) -> None:
        self._connection = connection
        self._redis = connection.client
        self._prefix = f"{prefix}history-bytes:"
        self._documents_prefix = documents_prefix
        self._note = self._redis.register_script(ACCOUNT + NOTE)
        self._total = self._redis.register_script(ACCOUNT + TOTAL)
        self._audit_cursors: dict[str, int] = {}  # of the tenants whose total has been asked for

    async def note(self, key: str, size: int, ttl_ms: int) -> None:
        call = self._note(self._account(key.partition(":")[0]), [key, size, ttl_ms])
        await self._connection.within(CALL_SECONDS, call)

    async def total(self, tenant: str) -> int:
        self._audit_cursors.setdefault(tenant, 0)
        call = self._total(self._account(tenant), [])
        return cast(int, await self._connection.within(CALL_SECONDS, call))

    async def correct(self, keys: list[str]) -> None:
        """Makes their entries agree with the documents. It reads again after it has written, so
        it does not undo a write that crossed with it."""
        noted: dict[str, int] = {}
        while keys:
            found = await self._read_sizes(keys)
            keys = [key for key in keys if noted.get(key) != found[key][0]]
            pipeline = self._redis.pipeline(transaction=False)
            for key in keys:
                noted[key] = found[key][0]
                await self._note(self._account(key.partition(":")[0]), [key, *found[key]], pipeline)
            await self._connection.within(CALL_SECONDS, pipeline.execute())

    async def correct_page(self, tenant: str, cursor: int) -> int:
        """Of a tenant's account. Returns the cursor of the next page, or 0 after the last."""
        call = self._redis.zscan(self._account(tenant)[0], cursor, count=PAGE)
        cursor, entries = await self._connection.within(CALL_SECONDS, call)
        await self.correct([cast(bytes, key).decode() for key, _ in entries])
        return cursor

    async def audit(self) -> None:
        """Corrects the next page of each account that a quota is held to."""
        for tenant, cursor in list(self._audit_cursors.items()):
            self._audit_cursors[tenant] = await self.correct_page(tenant, cursor)

    def _account(self, tenant: str) -> list[str]:
        return [f"{self._prefix}{{{tenant}}}:{name}" for name in ("expiry", "sizes")]

    async def _read_sizes(self, keys: list[str]) -> dict[str, tuple[int, int]]:
        """The size of each, and the milliseconds that it has left."""
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.hget(self._documents_prefix + key, SIZE)
            pipeline.pttl(self._documents_prefix + key)
        answers = await self._connection.within(CALL_SECONDS, pipeline.execute())
        return {
            key: (int(size or 0), ttl_ms or 1)
            for key, size, ttl_ms in zip(keys, answers[::2], answers[1::2], strict=True)
        }
