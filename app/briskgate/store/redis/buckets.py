"""Token buckets that replicas share."""

from collections.abc import Sequence
from typing import cast

from briskgate.store.redis.connection import Connection

CALL_SECONDS = 0.25

# The same rule as gateway/limits.py applies locally. A bucket that is absent is full.
DRAW = """
local clock = redis.call('TIME')
local now, levels, is_allowed = clock[1] + clock[2] / 1e6, {}, true
for i, key in ipairs(KEYS) do
  local size, stored = tonumber(ARGV[2 * i]), redis.call('HMGET', key, 'level', 'at')
  local refill = math.max(0, now - (stored[2] or now)) * size / 60
  levels[i] = math.min(size, (stored[1] or size) + refill)
  is_allowed = is_allowed and (levels[i] >= 1 or ARGV[1] == '1')
end
for i, key in ipairs(KEYS) do
  local size = tonumber(ARGV[2 * i])
  if is_allowed then
    levels[i] = math.min(size, levels[i] - ARGV[2 * i + 1])
    redis.call('HSET', key, 'level', levels[i], 'at', now)
    redis.call('EXPIRE', key, math.ceil((size - levels[i]) * 60 / size) + 1)
  end
  levels[i] = tostring(levels[i])
end
return {is_allowed and 1 or 0, levels}
"""


class RedisBuckets:
    def __init__(self, connection: Connection, prefix: str) -> None:
        self._connection = connection
        self._prefix = prefix
        self._draw = connection.client.register_script(DRAW)

    async def draw(
        self, tenant: str, draws: Sequence[tuple[str, int, float]], *, force: bool
    ) -> tuple[bool, list[float]]:
        """Each draw is (kind, size, amount). Returns whether all were made, and the levels."""
        keys = [f"{self._prefix}limits:{{{tenant}}}:{kind}" for kind, _, _ in draws]
        numbers = [number for _, size, amount in draws for number in (size, amount)]
        call = self._draw(keys, [int(force), *numbers])
        answer = await self._connection.within(CALL_SECONDS, call)
        is_allowed, levels = cast(tuple[int, list[bytes]], answer)
        return bool(is_allowed), list(map(float, levels))

    async def probe(self) -> None:
        await self._connection.within(CALL_SECONDS, self._connection.client.exists(self._prefix))

    async def close(self) -> None:
        await self._connection.close()
