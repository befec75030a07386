"""The archive on Redis: a hash for each document, so that it changes and expires as a whole."""

import asyncio
import math
import struct
from collections.abc import Mapping, Sequence
from typing import cast

from briskgate.store.contracts import HEAD, READ_BYTES
from briskgate.store.redis.connection import Connection
from briskgate.store.redis.usage import DOCUMENT_SIZE, SIZE, RedisUsage

CALL_SECONDS = 2.0
INLINE_FIELDS = 1000  # more are packed on a thread
REFUSED = -1

READ = f"""
local values, bytes = {{}}, 0
for i, field in ipairs(ARGV) do
  values[i] = redis.call('HGET', KEYS[1], field)
  bytes = bytes + (values[i] and #values[i] or 0)
  if bytes > {READ_BYTES} then break end
end
return values
"""
# Returns the document's new size. An empty string stands for absence. A full Redis refuses a script
# only at its first write, and only if that can take memory. So values are set before any is
# removed, which refuses a write whole, and the head comes last, which lets a deletion through.
WRITE = f"""{DOCUMENT_SIZE}
local key, expected, head, ttl, packed = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local current = redis.call('HGET', key, '{HEAD}') or ''
if head == '' and (current == expected or current == '') then
  redis.call('UNLINK', key)
  return 0
end
local size = size_of(key)
if current == head then return size end  -- this very call, sent again after its answer was lost
if current ~= expected then return {REFUSED} end

local function in_batches(command, arguments, on_answer)
  for first = 1, #arguments, 1000 do
    local last = math.min(first + 999, #arguments)
    local answer = redis.call(command, key, unpack(arguments, first, last))
    if on_answer then on_answer(answer, first - 1) end
  end
end

local fields, to_set, to_remove, offset = {{'{HEAD}'}}, {{}}, {{}}, 1
size = size + #'{HEAD}' + #head
while offset <= #packed do
  local field, value
  field, value, offset = struct.unpack('<I4c0I4c0', packed, offset)
  fields[#fields + 1] = field
  if value == '' then
    to_remove[#to_remove + 1] = field
  else
    to_set[#to_set + 1] = field
    to_set[#to_set + 1] = value
    size = size + #field + #value
  end
end
in_batches('HMGET', fields, function(old_values, skipped)
  for i, old in ipairs(old_values) do
    if old then size = size - #fields[skipped + i] - #old end
  end
end)
in_batches('HSET', to_set)
in_batches('HDEL', to_remove)
redis.call('HSET', key, '{HEAD}', head, '{SIZE}', size)
if ttl > 0 then redis.call('PEXPIRE', key, ttl) else redis.call('PERSIST', key) end
return size
"""


class RedisArchive:
    kind = "redis"

    def __init__(
        self, connection: Connection, prefix: str, ttl_seconds: float, *, counts_usage: bool = False
    ) -> None:
        self._connection = connection
        self._prefix = f"{prefix}history:"
        self._ttl_ms = math.ceil(ttl_seconds * 1000)
        self._read = connection.client.register_script(READ)
        self._write = connection.client.register_script(WRITE)
        self._counts_usage = counts_usage
        self._usage = RedisUsage(connection, prefix, self._prefix)

    async def start(self) -> None:
        """Redis expires documents itself."""
        if self._counts_usage:
            self._usage.start_recount()

    async def read(self, key: str, fields: Sequence[str]) -> list[bytes | None]:
        call = self._read([self._prefix + key], list(fields))
        return cast(list[bytes | None], await self._connection.within(CALL_SECONDS, call))

    async def write(
        self, key: str, head: bytes | None, changes: Mapping[str, bytes | None]
    ) -> bool:
        is_short = len(changes) <= INLINE_FIELDS
        packed = _pack(changes) if is_short else await asyncio.to_thread(_pack, changes)
        arguments: list[bytes | int] = [head or b"", changes[HEAD] or b"", self._ttl_ms, packed]
        call = self._write([self._prefix + key], arguments)
        size = cast(int, await self._connection.within(CALL_SECONDS, call))
        if size != REFUSED and self._counts_usage:
            await self._usage.note(key, size, self._ttl_ms)
        return size != REFUSED

    async def usage(self, tenant: str) -> int:
        return await self._usage.total(tenant)

    async def close(self) -> None:
        await self._usage.close()
        await self._connection.close()


def _pack(changes: Mapping[str, bytes | None]) -> bytes:
    """As one argument, since the client would spend too long on the event loop writing many."""
    packed = bytearray()
    for field, value in changes.items():
        if field != HEAD:
            for part in (field.encode(), value or b""):
                packed += struct.pack("<I", len(part))
                packed += part
    return bytes(packed)
