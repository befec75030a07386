"""A cache on Redis that keeps to its own budget."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import cast

from briskgate.store.redis.connection import Connection
from briskgate.store.redis.size_account import size_account

READ_SECONDS = 0.25  # a reply waits for this
WRITE_SECONDS = 2.0

# Redis's own maxmemory would evict other people's keys too, so the cache keeps its own account.
ACCOUNT = f"""{size_account("total")}
local ttl, budget = tonumber(ARGV[1]), tonumber(ARGV[2])

local function drop(key)
  forget(key)
  return redis.call('DEL', key)
end

local function outlast_entries()
  for _, key in ipairs({{by_expiry, sizes}}) do
    if redis.call('PTTL', key) < ttl then redis.call('PEXPIRE', key, ttl) end
  end
end
"""
PUT = """
if redis.call('EXISTS', by_expiry) == 0 then redis.call('DEL', sizes) end
for _, key in ipairs(redis.call('ZRANGEBYSCORE', by_expiry, 0, now, 'LIMIT', 0, 100)) do
  drop(key)
end
for i = 3, #ARGV do
  redis.call('SET', KEYS[i], ARGV[i], 'PX', ttl)
  redis.call('ZADD', by_expiry, now + ttl, KEYS[i])
  redis.call('HINCRBY', sizes, 'total', #ARGV[i] - (redis.call('HGET', sizes, KEYS[i]) or 0))
  redis.call('HSET', sizes, KEYS[i], #ARGV[i])
end
while redis.call('HINCRBY', sizes, 'total', 0) > budget and redis.call('ZCARD', by_expiry) > 0 do
  drop(redis.call('ZRANGE', by_expiry, 0, 0)[1])
end
outlast_entries()
"""
TOUCH = """
local missing = {}
for i = 3, #KEYS do
  if redis.call('PEXPIRE', KEYS[i], ttl) == 1 then
    redis.call('ZADD', by_expiry, now + ttl + (#KEYS - i) / 1000, KEYS[i])
  else
    table.insert(missing, i - 3)
  end
end
outlast_entries()
return missing
"""
# After one entry, KEYS has its tags. Each is a sorted set of keys, by when they expire.
TAG = """
for i = 4, #KEYS do
  redis.call('ZADD', KEYS[i], now + ttl, KEYS[3])
  redis.call('ZREMRANGEBYSCORE', KEYS[i], 0, now)
  if redis.call('PTTL', KEYS[i]) < ttl then redis.call('PEXPIRE', KEYS[i], ttl) end
end
"""
PUT_TAGGED = PUT + TAG
DROP = """
local dropped = 0
for i = 3, #KEYS do dropped = dropped + drop(KEYS[i]) end
return dropped
"""


class RedisCache:
    kind = "redis"

    def __init__(
        self, connection: Connection, prefix: str, name: str, budget: int, ttl_seconds: float
    ) -> None:
        self._connection = connection
        self._redis = connection.client
        self.budget = budget
        self._prefix = f"{prefix}{{{name}}}:v1:"  # the braces keep a script's keys in one slot
        self._ttl_ms = math.ceil(ttl_seconds * 1000)
        self._scripts = {
            body: self._redis.register_script(ACCOUNT + body)
            for body in (PUT, PUT_TAGGED, TOUCH, DROP, TAG)
        }

    async def get(self, key: str) -> bytes | None:
        return (await self.get_many([key]))[0]

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        call = self._redis.mget([self._prefix + key for key in keys])
        return cast(list[bytes | None], await self._connection.within(READ_SECONDS, call))

    async def scan(self, after: float, count: int) -> list[tuple[float, str, bytes | None]]:
        by_expiry = f"{self._prefix}#expiry"
        call = self._redis.zrangebyscore(
            by_expiry, f"({after!r}", "+inf", 0, count, withscores=True
        )
        found = cast(list[tuple[bytes, float]], await self._connection.within(READ_SECONDS, call))
        keys = [key.decode().removeprefix(self._prefix) for key, _ in found]
        values = await self.get_many(keys) if keys else []
        return list(zip([expiry for _, expiry in found], keys, values, strict=True))

    async def put(self, key: str, value: bytes, tags: Collection[str] = ()) -> None:
        if len(value) <= self.budget:
            await self._run(PUT_TAGGED, [key, *map(_tag_key, tags)], [value])

    async def put_many(self, entries: Mapping[str, bytes]) -> None:
        if keys := [key for key, value in entries.items() if len(value) <= self.budget]:
            await self._run(PUT, keys, [entries[key] for key in keys])

    async def touch(self, keys: Sequence[str]) -> list[int]:
        return cast(list[int], await self._run(TOUCH, keys))

    async def drop(self, keys: Sequence[str]) -> int:
        return cast(int, await self._run(DROP, keys))

    async def tag(self, key: str, tags: Collection[str]) -> None:
        await self._run(TAG, [key, *map(_tag_key, tags)])

    async def tagged(self, tag: str, count: int) -> list[str]:
        call = self._redis.zrange(self._prefix + _tag_key(tag), 0, count - 1)
        keys = cast(list[bytes], await self._connection.within(WRITE_SECONDS, call))
        return [key.decode().removeprefix(self._prefix) for key in keys]

    async def untag(self, tag: str, keys: Sequence[str]) -> None:
        call = self._redis.zrem(self._prefix + _tag_key(tag), *(self._prefix + key for key in keys))
        await self._connection.within(WRITE_SECONDS, call)

    async def purge(self, pattern: str) -> int:
        cursor = 0
        dropped = 0
        while True:  # over the keys themselves, since an LRU Redis may have evicted the account
            scan = self._redis.scan(cursor, self._prefix + pattern, count=1000)
            cursor, found = await self._connection.within(WRITE_SECONDS, scan)
            keys = [cast(bytes, key).decode().removeprefix(self._prefix) for key in found]
            if keys := [key for key in keys if not key.startswith("#")]:
                dropped += cast(int, await self._run(DROP, keys))
            if not cursor:
                return dropped

    async def close(self) -> None:
        await self._connection.close()

    async def _run(self, script: str, keys: Sequence[str], values: Sequence[bytes] = ()) -> object:
        names = [self._prefix + key for key in ("#expiry", "#sizes", *keys)]
        call = self._scripts[script](names, [self._ttl_ms, self.budget, *values])
        return await self._connection.within(WRITE_SECONDS, call)


def _tag_key(tag: str) -> str:
    return f"#tagged:{tag}"
