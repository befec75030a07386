"""Notices on Redis: one sorted set, in which a subject's score is its mark."""

from collections.abc import Sequence
from typing import cast

from briskgate.store.contracts import BRIEF
from briskgate.store.redis.connection import Connection

CALL_SECONDS = 2.0
# Notices follow deletions, so they must pass a full Redis. It refuses no script that has written.
POST = f"""
local clock, newest = redis.call('TIME'), redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]
local mark = math.max(clock[1] * 1e6 + clock[2], (newest or 0) + 1)
local function whole(number) return string.format('%.0f', number) end
redis.call('ZREM', KEYS[1], unpack(ARGV, 2))
for _, subject in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], 0, whole(mark - ARGV[1] * 1e6))) do
  if string.sub(subject, 1, 1) == '{BRIEF}' then redis.call('ZREM', KEYS[1], subject) end
end
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], whole(mark), ARGV[i]) end
return mark
"""


class RedisNotices:
    never_waits = False

    """Replicas ask, so one that was cut off hears what it missed, which pub/sub would lose."""

    def __init__(self, connection: Connection, prefix: str) -> None:
        self._connection = connection
        self._key = f"{prefix}erasures:v1"
        self._post = connection.client.register_script(POST)

    async def post(self, subjects: Sequence[str], brief_seconds: float) -> int:
        call = self._post([self._key], [brief_seconds, *subjects])
        return cast(int, await self._connection.within(CALL_SECONDS, call))

    async def after(self, mark: int) -> list[tuple[str, int]]:
        call = self._connection.client.zrangebyscore(self._key, mark + 1, "+inf", withscores=True)
        found = cast(list[tuple[bytes, float]], await self._connection.within(CALL_SECONDS, call))
        return [(subject.decode(), int(score)) for subject, score in found]
