"""The labels by which the documents on Redis are found.

A tenant's index is in another slot than its documents, so the two cannot change together. Labels
are therefore added before a write and corrected after it, and the index may hold more than is true.
"""

import time
from typing import cast

from briskgate.store.contracts import HEAD, MOST_COUNTED, Found, Labeler, Labels
from briskgate.store.redis.connection import Connection

CALL_SECONDS = 2.0
LONGEST_UNCHECKED = 30 * 86400
PAGE = 200

# KEYS are a hash of each document's entry, and a sorted set of when each is due to be checked. An
# entry is a place and then labels, with spaces between. Each label is a sorted set of "PLACE NAME".
# It starts by removing, so that a full Redis lets a deletion through.
SET = """
local prefix, name, entry, due = unpack(ARGV)
local function for_each_label(entry, command, ...)
  local words = string.gmatch(entry, '%S+')
  local place = words()
  for label in words do
    local arguments = {...}
    table.insert(arguments, place .. ' ' .. name)
    redis.call(command, prefix .. label, unpack(arguments))
  end
end
redis.call('ZREM', KEYS[2], name)
for_each_label(redis.call('HGET', KEYS[1], name) or '', 'ZREM')
redis.call('HDEL', KEYS[1], name)
if entry ~= '' then
  for_each_label(entry, 'ZADD', 0)
  redis.call('HSET', KEYS[1], name, entry)
  redis.call('ZADD', KEYS[2], due, name)
end
"""


class RedisLabels:
    def __init__(
        self, connection: Connection, prefix: str, documents_prefix: str, labeler: Labeler
    ) -> None:
        self._connection = connection
        self._redis = connection.client
        self._prefix = f"{prefix}history-index:v1:"
        self._tenants = f"{self._prefix}tenants"
        self._documents_prefix = documents_prefix
        self._labeler = labeler
        self._script = self._redis.register_script(SET)

    def of(self, head: bytes | None) -> Labels | None:
        return self._labeler(head) if head else None

    async def put(self, entries: dict[str, Labels | None]) -> None:
        """By key. Each is checked again by the first sweep, which learns when it expires."""
        await self._write({key: (labels, 0) for key, labels in entries.items()})

    async def correct(self, keys: list[str]) -> None:
        """Makes their labels those of their heads. It reads again after it has written, so of the
        callers that cross, the last to write sees the last head."""
        written: dict[str, tuple[Labels | None, float]] = {}
        while keys:
            found = await self._read_heads(keys)
            keys = [key for key in keys if key not in written or written[key][0] != found[key][0]]
            written = {key: found[key] for key in keys}
            await self._write(written)

    async def find(
        self, tenant: str, label: str, after: Found | None, count: int, *, descending: bool
    ) -> list[Found]:
        key = self._of_tenant(tenant, label)
        start = f"({after.place} {after.name}" if after else "+" if descending else "-"
        read = self._redis.zrevrangebylex if descending else self._redis.zrangebylex
        call = read(key, start, "-" if descending else "+", 0, count)
        members = cast(list[bytes], await self._connection.within(CALL_SECONDS, call))
        return [Found(*member.decode().split(" ", 1)) for member in members]

    async def count(self, tenant: str, label: str) -> int:
        call = self._redis.zcard(self._of_tenant(tenant, label))
        return min(MOST_COUNTED, await self._connection.within(CALL_SECONDS, call))

    async def sweep(self) -> None:
        """Redis expires documents without a word, so each is looked at once it is due to go."""
        for tenant in map(
            bytes.decode, cast(set[bytes], await self._redis.smembers(self._tenants))
        ):
            due = self._of_tenant(tenant, "#due")
            now = time.time()
            while names := await self._redis.zrangebyscore(due, 0, now, 0, PAGE):
                await self.correct([f"{tenant}:{cast(bytes, name).decode()}" for name in names])

    async def _read_heads(self, keys: list[str]) -> dict[str, tuple[Labels | None, float]]:
        """The labels of each, and when to look at it again."""
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.hget(self._documents_prefix + key, HEAD)
            pipeline.ttl(self._documents_prefix + key)
        answers = await self._connection.within(CALL_SECONDS, pipeline.execute())
        now = time.time()
        return {
            key: (self.of(head), now + (ttl + 1 if ttl >= 0 else LONGEST_UNCHECKED))
            for key, head, ttl in zip(keys, answers[::2], answers[1::2], strict=True)
        }

    async def _write(self, entries: dict[str, tuple[Labels | None, float]]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for tenant in {key.partition(":")[0] for key, (labels, _) in entries.items() if labels}:
            pipeline.sadd(self._tenants, tenant)
        for key, (labels, due) in entries.items():
            tenant, _, name = key.partition(":")
            entry = " ".join([labels.place, *labels.names]) if labels else ""
            prefix = self._of_tenant(tenant, "")
            await self._script(
                [f"{prefix}#entries", f"{prefix}#due"], [prefix, name, entry, due], pipeline
            )
        await self._connection.within(CALL_SECONDS, pipeline.execute())

    def _of_tenant(self, tenant: str, name: str) -> str:
        return f"{self._prefix}{{{tenant}}}:{name}"
