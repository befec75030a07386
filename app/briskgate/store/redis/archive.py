"""The archive on Redis: a hash for each document, so that it changes and expires as a whole."""

import asyncio
import contextlib
import logging
import math
import struct
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from itertools import compress
from typing import cast

from briskgate.store.contracts import HEAD, READ_BYTES, Document, Labeler, StoreError
from briskgate.store.redis.checkup import require_no_eviction
from briskgate.store.redis.connection import Connection
from briskgate.store.redis.labels import RedisLabels
from briskgate.store.redis.ledger import RedisLedger
from briskgate.store.redis.migration import Migration
from briskgate.store.redis.notices import RedisNotices
from briskgate.store.redis.sizes import SIZE, RedisSizes
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

CALL_SECONDS = 2.0
INLINE_FIELDS = 1000  # more are packed on a thread
BULK_SECONDS = 120.0
EXPORTED_AT_ONCE = 50
SWEEP_SECONDS = 60
POLICY_SECONDS = 2.0  # for which Redis is trusted to keep the eviction policy that it last gave
GONE = -2  # as a time to live

READ = f"""
local values, bytes = {{}}, 0
for i, field in ipairs(ARGV) do
  values[i] = redis.call('HGET', KEYS[1], field)
  bytes = bytes + (values[i] and #values[i] or 0)
  if bytes > {READ_BYTES} then break end
end
return values
"""
# Returns the document's new size, or nil if its head is not the one expected. An empty string
# stands for absence. A full Redis refuses a script only at its first write, and only if that can
# take memory. So values are set before any is removed, which refuses a write whole, and the head
# comes last, which lets a deletion through.
WRITE = f"""
local key, expected, head, ttl, packed = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local current = redis.call('HGET', key, '{HEAD}') or ''
if head == '' and (current == expected or current == '') then
  redis.call('UNLINK', key)
  return 0
end
local size = tonumber(redis.call('HGET', key, '{SIZE}')) or 0
if current == head then return size end  -- this very call, sent again after its answer was lost
if current ~= expected then return nil end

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
# Its first write takes memory, so a full Redis refuses it before the old document has gone.
REPLACE = f"""
local key, head, size, expires, packed = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
redis.call('HSET', key, '{SIZE}', size)
redis.call('UNLINK', key)
redis.call('HSET', key, '{HEAD}', head, '{SIZE}', size)
local offset = 1
while offset <= #packed do
  local field, value
  field, value, offset = struct.unpack('<I4c0I4c0', packed, offset)
  redis.call('HSET', key, field, value)
end
if expires ~= '0' then redis.call('PEXPIREAT', key, expires) end
"""


class RedisArchive:
    kind = "redis"

    def __init__(
        self, connection: Connection, prefix: str, ttl_seconds: float, labeler: Labeler
    ) -> None:
        self.ledger = RedisLedger(connection, prefix)
        self.notices = RedisNotices(connection, prefix)
        self._connection = connection
        self._prefix = f"{prefix}history:"
        self._ttl_ms = math.ceil(ttl_seconds * 1000)
        self._read = connection.client.register_script(READ)
        self._write = connection.client.register_script(WRITE)
        self._replace = connection.client.register_script(REPLACE)
        self._sizes = RedisSizes(connection, prefix, self._prefix)
        self._labels = RedisLabels(connection, prefix, self._prefix, labeler)
        self._migration = Migration(connection, prefix, self._labels, self._sizes)
        self._trusted_until = 0.0
        self._upkeep: list[asyncio.Task[None]] = []
        self.find = self._labels.find
        self.count = self._labels.count
        self.labelled = self._migration.labelled
        self.stored_bytes = self._sizes.total

    async def start(self) -> None:
        """Redis expires documents itself."""
        self._upkeep = [asyncio.create_task(job) for job in (self._migration.run(), self._sweep())]

    async def read(self, key: str, fields: Sequence[str]) -> list[bytes | None]:
        call = self._read([self._prefix + key], list(fields))
        return cast(list[bytes | None], await self._connection.within(CALL_SECONDS, call))

    async def write(
        self, key: str, head: bytes | None, changes: Mapping[str, bytes | None]
    ) -> bool:
        if None not in changes.values():
            await self._require_no_eviction()
        is_short = len(changes) <= INLINE_FIELDS
        packed = _pack(changes) if is_short else await asyncio.to_thread(_pack, changes)
        arguments: list[bytes | int] = [head or b"", changes[HEAD] or b"", self._ttl_ms, packed]
        old = self._labels.of(head)
        new = self._labels.of(changes[HEAD])
        if new and new != old:
            await self._labels.put({key: new._replace(names=new.names | (old or new).names)})
        call = self._write([self._prefix + key], arguments)
        size = cast(int | None, await self._connection.within(CALL_SECONDS, call))
        with contextlib.suppress(StoreError):  # the write is made, and the rest is left to a sweep
            if new != old:
                await self._labels.correct([key])
            if size is not None:
                await self._sizes.note(key, size, self._ttl_ms)
        return size is not None

    async def count_bytes(self) -> None:
        """They are always counted, so that a quota that is set later needs no scan."""

    async def export(self) -> AsyncGenerator[Document, None]:
        redis = self._connection.client
        seen: set[bytes] = set()  # a scan may give a key twice
        layout = await self._connection.settled_layout()
        for shard in await self._connection.within(CALL_SECONDS, redis.shards()):
            cursor = None
            while cursor != 0:
                scan = redis.scan_shard(shard, cursor or 0, f"{self._prefix}*", EXPORTED_AT_ONCE)
                cursor, found = await self._connection.within(CALL_SECONDS, scan)
                keys = list(set(found) - seen)
                seen.update(keys)
                for document in await self._read_whole(keys):
                    yield document
        await self._connection.settled_layout(layout)

    async def existing(self, keys: Sequence[str]) -> list[str]:
        pipeline = self._connection.client.pipeline(transaction=False)
        for key in keys:
            pipeline.exists(self._prefix + key)
        return list(compress(keys, await self._connection.within(BULK_SECONDS, pipeline.execute())))

    async def replace(self, documents: Sequence[Document]) -> None:
        await self._require_no_eviction()
        await self._labels.put({d.key: self._labels.of(d.fields.get(HEAD)) for d in documents})
        pipeline = self._connection.client.pipeline(transaction=False)
        for key, expires, fields in documents:
            size = sum(len(field.encode()) + len(value) for field, value in fields.items())
            expires_ms = math.ceil((expires or 0) * 1000)
            arguments: list[bytes | int] = [fields.get(HEAD, b""), size, expires_ms, _pack(fields)]
            await self._replace([self._prefix + key], arguments, pipeline)
        await self._connection.within(BULK_SECONDS, pipeline.execute())
        await self._sizes.correct([document.key for document in documents])

    async def close(self) -> None:
        await cancel_all(self._upkeep)
        await self._connection.close()

    async def _require_no_eviction(self) -> None:
        """Redis may have been down at the start, and its policy can change while it runs."""
        if time.monotonic() >= self._trusted_until:
            await require_no_eviction(self._connection, has_expiry=bool(self._ttl_ms))
            self._trusted_until = time.monotonic() + POLICY_SECONDS

    async def _read_whole(self, keys: list[bytes]) -> list[Document]:
        pipeline = self._connection.client.pipeline(transaction=False)
        for key in keys:
            pipeline.hgetall(key)
            pipeline.pttl(key)
        answers = await self._connection.within(BULK_SECONDS, pipeline.execute())
        documents = []
        for key, stored, ttl_ms in zip(keys, answers[::2], answers[1::2], strict=True):
            fields = {name.decode(): value for name, value in stored.items()}
            fields.pop(SIZE, None)
            if fields and ttl_ms != GONE:
                expires = time.time() + ttl_ms / 1000 if ttl_ms >= 0 else None
                documents.append(Document(key.decode().removeprefix(self._prefix), expires, fields))
        return documents

    async def _sweep(self) -> None:
        while True:
            try:
                await self._connection.within(None, self._labels.sweep())
                await self._sizes.audit()
            except StoreError as error:
                log.debug("Cannot tend the index of conversations. %s", error)
            await asyncio.sleep(SWEEP_SECONDS)


def _pack(changes: Mapping[str, bytes | None]) -> bytes:
    """As one argument, since the client would spend too long on the event loop writing many."""
    packed = bytearray()
    for field, value in changes.items():
        if field != HEAD:
            for part in (field.encode(), value or b""):
                packed += struct.pack("<I", len(part))
                packed += part
    return bytes(packed)
