"""The archive on Redis: a hash for each document, so that it changes and expires as a whole."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

from briskgate.store.contracts import HEAD
from briskgate.store.redis.connection import Connection

CALL_SECONDS = 2.0

# An empty string stands for absence. The first command that writes is HSET, since that is the
# only point at which a full Redis refuses a script.
WRITE = f"""
local key, expected, head, ttl = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
local current = redis.call('HGET', key, '{HEAD}') or ''
if current == head then return 1 end  -- this very call, sent again after its answer was lost
if current ~= expected then return 0 end
if head == '' then return redis.call('UNLINK', key) end
redis.call('HSET', key, '{HEAD}', head)
for i = 4, #ARGV, 2 do
  if ARGV[i + 1] == '' then
    redis.call('HDEL', key, ARGV[i])
  else
    redis.call('HSET', key, ARGV[i], ARGV[i + 1])
  end
end
if ttl > 0 then redis.call('PEXPIRE', key, ttl) else redis.call('PERSIST', key) end
return 1
"""


class RedisArchive:
    kind = "redis"

    def __init__(self, connection: Connection, prefix: str, ttl_seconds: float) -> None:
        self._connection = connection
        self._prefix = f"{prefix}history:"
        self._ttl_ms = math.ceil(ttl_seconds * 1000)
        self._write = connection.client.register_script(WRITE)

    async def start(self) -> None:
        """Redis expires documents itself."""

    async def read(self, key: str, fields: Sequence[str]) -> list[bytes | None]:
        call = self._connection.client.hmget(self._prefix + key, list(fields))
        return cast(list[bytes | None], await self._connection.within(CALL_SECONDS, call))

    async def write(
        self, key: str, head: bytes | None, changes: Mapping[str, bytes | None]
    ) -> bool:
        arguments: list[str | bytes | int] = [head or b"", changes[HEAD] or b"", self._ttl_ms]
        for field, value in changes.items():
            if field != HEAD:
                arguments += [field, value or b""]
        call = self._write([self._prefix + key], arguments)
        return bool(await self._connection.within(CALL_SECONDS, call))

    async def close(self) -> None:
        await self._connection.close()
