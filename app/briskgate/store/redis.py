"""The store that replicas share."""

import asyncio
import math
from collections.abc import Awaitable
from typing import TypeVar, cast

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from briskgate.errors import StartupError
from briskgate.store.store import StoreError

PREFIX = "briskgate:{cache}:v1:"  # the braces keep the script's keys in one cluster slot
READ_SECONDS = 0.25  # a reply waits for this
WRITE_SECONDS = 2.0
CONNECTIONS = 16
Result = TypeVar("Result")

# Redis's own maxmemory would evict other people's keys too, so the cache keeps its own account:
# a sorted set of keys by expiry, and a hash of their sizes with the total.
PUT = """
local key, by_expiry, sizes = KEYS[1], KEYS[2], KEYS[3]
local value, ttl, budget = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

local function drop(name)
  local size = tonumber(redis.call('HGET', sizes, name)) or 0
  redis.call('DEL', name)
  redis.call('ZREM', by_expiry, name)
  redis.call('HDEL', sizes, name)
  return redis.call('HINCRBY', sizes, 'total', 0 - size)
end

if redis.call('EXISTS', by_expiry) == 0 then redis.call('DEL', sizes) end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', by_expiry, 0, now, 'LIMIT', 0, 100)) do
  drop(name)
end
drop(key)
redis.call('SET', key, value, 'PX', ttl)
redis.call('ZADD', by_expiry, now + ttl, key)
redis.call('HSET', sizes, key, #value)
local total = redis.call('HINCRBY', sizes, 'total', #value)
while total > budget and redis.call('ZCARD', by_expiry) > 0 do
  total = drop(redis.call('ZRANGE', by_expiry, 0, 0)[1])
end
for _, name in ipairs({by_expiry, sizes}) do
  if redis.call('PTTL', name) < ttl then redis.call('PEXPIRE', name, ttl) end
end
"""


class RedisStore:
    kind = "redis"

    def __init__(self, url: str, budget: int) -> None:
        try:
            # The one retry replaces a pooled connection that a restart of Redis has closed.
            # The default pool fails a burst of calls where this one makes them take turns.
            pool = BlockingConnectionPool.from_url(
                url, max_connections=CONNECTIONS, retry=Retry(NoBackoff(), 1), socket_timeout=None
            )
        except ValueError:  # its message may quote the password
            raise StartupError("--redis-url should look like redis://host:6379/0.") from None
        self._redis = Redis.from_pool(pool)
        self._put, self._budget = self._redis.register_script(PUT), budget

    async def get(self, key: str) -> bytes | None:
        return cast(bytes | None, await _within(READ_SECONDS, self._redis.get(PREFIX + key)))

    async def put(self, key: str, value: bytes, ttl_seconds: float) -> None:
        if len(value) <= self._budget:
            keys = [PREFIX + name for name in (key, "#expiry", "#sizes")]
            arguments: list[bytes | int] = [value, math.ceil(ttl_seconds * 1000), self._budget]
            await _within(WRITE_SECONDS, self._put(keys, arguments))

    async def close(self) -> None:
        await self._redis.aclose()


async def _within(seconds: float, call: Awaitable[Result]) -> Result:
    try:
        async with asyncio.timeout(seconds):
            return await call
    except TimeoutError:
        raise StoreError(f"Redis did not answer within {seconds} s") from None
    except (RedisError, OSError) as error:
        raise StoreError(f"Redis: {error}") from error
