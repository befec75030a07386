"""The ledger of usage on Redis, in format 2. All its keys are in one slot:

days                 a sorted set of the days
tenants:DAY          a sorted set of that day's tenants
counts:DAY:TENANT    a hash, from NAME:MODEL to an amount
holds:DAY:TENANT     a hash, from a writer to its tokens and their expiry
writer:WRITER        the serial of its last batch
"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

import msgspec

from briskgate.store.ledger import (
    CHARGED,
    HOLD_SECONDS,
    SPARE_PARTS,
    Account,
    Batch,
    Claim,
    Counts,
    Hold,
    Ledger,
)
from briskgate.store.redis.connection import Connection

CALL_SECONDS = 2.0
WRITER_SECONDS = 90 * 86400  # a batch can wait in a spool for this long, and still count once
PAGE = 100  # pairs of a day and a tenant

# ARGV is the keys' prefix, and the call's arguments as JSON, which is far quicker to send than many
# words. Amounts are text in it, since Lua would write a large number with an exponent.
COMMON = """
local root = ARGV[1]
local prefix, arguments = root .. 'v2:', cjson.decode(ARGV[2])

local function list(day, tenant)
  redis.call('ZADD', prefix .. 'days', 0, day)
  redis.call('ZADD', prefix .. 'tenants:' .. day, 0, tenant)
  return prefix .. 'counts:' .. day .. ':' .. tenant
end
"""
# A full Redis refuses only a script's first write, so it takes all or none.
WRITE = f"""
local command, writer, serial, accounts = unpack(arguments)
if writer ~= '' then
  if tonumber(redis.call('GET', prefix .. 'writer:' .. writer) or 0) >= serial then return end
  redis.call('SET', prefix .. 'writer:' .. writer, serial, 'EX', {WRITER_SECONDS})
end
for _, account in ipairs(accounts) do
  local day, tenant, model, counts = unpack(account)
  local key = list(day, tenant)
  for name, amount in pairs(counts) do redis.call(command, key, name .. ':' .. model, amount) end
end
"""
# The rule is that of `ledger.grant`.
HOLD = f"""
local writer, day, claims = unpack(arguments)
local now, holds = tonumber(redis.call('TIME')[1]), {{}}
for _, claim in ipairs(claims) do
  local tenant, budget, used, needed = unpack(claim)
  local key, spent, others = prefix .. 'holds:' .. day .. ':' .. tenant, 0, 0
  local counts = redis.call('HGETALL', prefix .. 'counts:' .. day .. ':' .. tenant)
  for i = 1, #counts, 2 do
    local name = string.match(counts[i], '^[^:]*')
    if name == '{CHARGED[0]}' or name == '{CHARGED[1]}' then spent = spent + counts[i + 1] end
  end
  redis.call('HDEL', key, writer)
  local held = redis.call('HGETALL', key)
  for i = 1, #held, 2 do
    local tokens, expiry = string.match(held[i + 1], '(%S+) (%S+)')
    if tonumber(expiry) < now then redis.call('HDEL', key, held[i])
    else others = others + tokens end
  end
  local room, tokens = budget - spent - others, used
  if room > used then tokens = needed + math.floor(math.max(0, room - needed) / {SPARE_PARTS}) end
  redis.call('HSET', key, writer, string.format('%.0f %d', tokens, now + {HOLD_SECONDS}))
  redis.call('EXPIRE', key, {HOLD_SECONDS} + 1)
  table.insert(holds, {{spent, tokens}})
end
return holds
"""
READ = """
local found = {}
for i, pair in ipairs(arguments) do
  local fields = redis.call('HGETALL', prefix .. 'counts:' .. pair[1] .. ':' .. pair[2])
  found[i] = {}
  for j = 1, #fields, 2 do found[i][fields[j]] = fields[j + 1] end
end
return cjson.encode(found)
"""
# Format 1 had one hash for each day, so one tenant's counts could not be read alone. This moves
# some of its newest day's, and returns that day, or nothing once format 1 is gone.
MIGRATE = """
local days = root .. 'v1:days'
local day = redis.call('ZREVRANGE', days, 0, 0)[1]
if not day or day < arguments[1] then return day end
local old, cursor = root .. 'v1:' .. day, root .. 'v1:cursor:' .. day
local from = redis.call('GET', cursor) or 0
local place, fields = unpack(redis.call('HSCAN', old, from, 'COUNT', 1000))
redis.call('DEL', cursor)
for i = 1, #fields, 2 do
  local tenant, model, name = unpack(cjson.decode(fields[i]))
  if redis.call('HDEL', old, fields[i]) == 1 then
    redis.call('HINCRBY', list(day, tenant), name .. ':' .. model, fields[i + 1])
  end
end
if redis.call('EXISTS', old) == 0 then redis.call('ZREM', days, day)
else redis.call('SET', cursor, place) end
return day
"""
_page_decoder = msgspec.json.Decoder(list[dict[str, int] | tuple[()]], strict=False)


class RedisLedger(Ledger):
    def __init__(self, connection: Connection, prefix: str) -> None:
        self._connection = connection
        self._root = f"{prefix}{{usage}}:"
        self._is_migrated = False
        self._scripts = {
            body: connection.client.register_script(COMMON + body)
            for body in (WRITE, HOLD, READ, MIGRATE)
        }

    async def add(self, batch: Batch) -> None:
        await self._write("HINCRBY", batch)

    async def replace(self, counts: Counts) -> None:
        if counts:
            await self._migrate(min(counts).day)
            await self._write("HSET", Batch("", 0, counts))

    async def hold(self, writer: str, day: str, claims: Mapping[str, Claim]) -> dict[str, Hold]:
        await self._migrate(day)
        holds = await self._run(HOLD, writer, day, [(name, *each) for name, each in claims.items()])
        return {tenant: Hold(*hold) for tenant, hold in zip(claims, holds, strict=True)}

    async def pages(
        self, tenant: str | None, first_day: str, last_day: str
    ) -> AsyncIterator[Counts]:
        await self._migrate(first_day)
        pairs: list[tuple[str, str]] = []
        for day in await self._members("days", f"[{first_day}", f"[{last_day}"):
            tenants = [tenant] if tenant else await self._members(f"tenants:{day}", "-", "+")
            for each in tenants:
                pairs.append((day, each))
                if len(pairs) == PAGE:
                    yield await self._read(pairs)
                    pairs = []
        if pairs:
            yield await self._read(pairs)

    async def _members(self, key: str, first: str, last: str) -> list[str]:
        call = self._connection.client.zrangebylex(f"{self._root}v2:{key}", first, last)
        members = cast(list[bytes], await self._connection.within(CALL_SECONDS, call))
        return list(map(bytes.decode, members))

    async def _read(self, pairs: list[tuple[str, str]]) -> Counts:
        counts: Counts = {}
        hashes = _page_decoder.decode(await self._run(READ, *pairs))
        for (day, tenant), fields in zip(pairs, hashes, strict=True):
            for field, amount in dict(fields).items():
                name, _, model = field.partition(":")
                counts.setdefault(Account(day, tenant, model), Counter())[name] = amount
        return counts

    async def _write(self, command: str, batch: Batch) -> None:
        accounts = [
            (*account, {name: str(amount) for name, amount in each.items()})
            for account, each in batch.counts.items()
        ]
        await self._run(WRITE, command, batch.writer, batch.serial, accounts)

    async def _migrate(self, first_day: str) -> None:
        """Newest first, so that a budget waits only for today's counts."""
        while not self._is_migrated:
            day = await self._run(MIGRATE, first_day)
            self._is_migrated = day is None
            if day and day.decode() < first_day:
                return

    async def _run(self, script: str, *arguments: object) -> Any:
        words: list[str | bytes] = [self._root, msgspec.json.encode(arguments)]
        call = self._scripts[script]([f"{self._root}v2:days"], words)  # the key gives the slot
        return await self._connection.within(CALL_SECONDS, call)
