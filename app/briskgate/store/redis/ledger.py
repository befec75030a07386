"""The ledger of usage on Redis, in format 2. All its keys are in one slot:

days                         a sorted set of the days
tenants:DAY                  a sorted set of that day's tenants
counts:DAY:TENANT            a hash, from NAME:MODEL to an amount
names:DAY:TENANT:SPLIT       a sorted set of the keys, or the users, that have shares of those
share:DAY:TENANT:SPLIT:WHO   a hash like that of the counts
holds:PERIOD:TENANT          a hash, from a writer to its amount and that one's expiry
writer:WRITER                the serial of its last batch
"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

import msgspec

from briskgate.store.ledger import (
    HOLD_SECONDS,
    MAX_NAMES,
    SPARE_PARTS,
    Account,
    Batch,
    Claim,
    Counts,
    Hold,
    Ledger,
    Period,
    Split,
)
from briskgate.store.redis.connection import Connection

CALL_SECONDS = 2.0
WRITER_SECONDS = 90 * 86400  # a batch can wait in a spool for this long, and still count once
PAGE = 100  # hashes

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
  local day, tenant, model, by, who, counts = unpack(account)
  local key = list(day, tenant)
  if by ~= '' then
    local split = day .. ':' .. tenant .. ':' .. by
    local names = prefix .. 'names:' .. split
    if redis.call('ZCARD', names) < {MAX_NAMES} then redis.call('ZADD', names, 0, who) end
    if not redis.call('ZSCORE', names, who) then counts = {{}} end
    key = prefix .. 'share:' .. split .. ':' .. who
  end
  for name, amount in pairs(counts) do redis.call(command, key, name .. ':' .. model, amount) end
end
"""
# The rule is that of `ledger.grant`.
HOLD = f"""
local writer, claims, period, days, names = unpack(arguments)
local is_counted = {{}}
for _, name in ipairs(names) do is_counted[name] = true end
local now, holds = tonumber(redis.call('TIME')[1]), {{}}
for _, claim in ipairs(claims) do
  local tenant, budget, used, needed = unpack(claim)
  local key, spent, others = prefix .. 'holds:' .. period .. ':' .. tenant, 0, 0
  for _, day in ipairs(days) do
    local counts = redis.call('HGETALL', prefix .. 'counts:' .. day .. ':' .. tenant)
    for i = 1, #counts, 2 do
      if is_counted[string.match(counts[i], '^[^:]*')] then spent = spent + counts[i + 1] end
    end
  end
  redis.call('HDEL', key, writer)
  local held = redis.call('HGETALL', key)
  for i = 1, #held, 2 do
    local amount, expiry = string.match(held[i + 1], '(%S+) (%S+)')
    if tonumber(expiry) < now then redis.call('HDEL', key, held[i])
    else others = others + amount end
  end
  local room, amount = budget - spent - others, used
  if room > used then amount = needed + math.floor(math.max(0, room - needed) / {SPARE_PARTS}) end
  redis.call('HSET', key, writer, string.format('%.0f %d', amount, now + {HOLD_SECONDS}))
  redis.call('EXPIRE', key, {HOLD_SECONDS} + 1)
  table.insert(holds, {{spent, amount}})
end
return holds
"""
READ = """
local found = {}
for i, key in ipairs(arguments) do
  local fields = redis.call('HGETALL', prefix .. key)
  found[i] = {}
  for j = 1, #fields, 2 do found[i][fields[j]] = fields[j + 1] end
end
return cjson.encode(found)
"""
FORGET = """
local tenant, who = unpack(arguments)
for _, day in ipairs(redis.call('ZRANGE', prefix .. 'days', 0, -1)) do
  local split = day .. ':' .. tenant .. ':user'
  if redis.call('ZREM', prefix .. 'names:' .. split, who) == 1 then
    redis.call('DEL', prefix .. 'share:' .. split .. ':' .. who)
  end
end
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
            for body in (WRITE, HOLD, READ, FORGET, MIGRATE)
        }

    async def add(self, batch: Batch) -> None:
        await self._write("HINCRBY", batch)

    async def replace(self, counts: Counts) -> None:
        if counts:
            await self._migrate(min(counts).day)
            await self._write("HSET", Batch("", 0, counts))

    async def hold(
        self, writer: str, period: Period, claims: Mapping[str, Claim]
    ) -> dict[str, Hold]:
        await self._migrate(period.days[0])
        listed = [(tenant, *claim) for tenant, claim in claims.items()]
        holds = await self._run(HOLD, writer, listed, *period)
        return {tenant: Hold(*hold) for tenant, hold in zip(claims, holds, strict=True)}

    async def pages(
        self, tenant: str | None, first_day: str, last_day: str
    ) -> AsyncIterator[Counts]:
        await self._migrate(first_day)
        hashes: dict[str, Account] = {}
        for day in await self._members("days", f"[{first_day}", f"[{last_day}"):
            tenants = [tenant] if tenant else await self._members(f"tenants:{day}", "-", "+")
            for each in tenants:
                hashes[f"counts:{day}:{each}"] = Account(day, each, "")
                if len(hashes) == PAGE:
                    yield await self._read(hashes)
                    hashes = {}
        if hashes:
            yield await self._read(hashes)

    async def shares(self, day: str, tenant: str, by: Split) -> Counts:
        split = f"{day}:{tenant}:{by}"
        names = await self._members(f"names:{split}", "-", "+")
        counts: Counts = {}
        for start in range(0, len(names), PAGE):
            some = names[start : start + PAGE]
            hashes = {f"share:{split}:{who}": Account(day, tenant, "", by, who) for who in some}
            counts |= await self._read(hashes)
        return counts

    async def forget_user(self, tenant: str, user: str) -> None:
        await self._run(FORGET, tenant, user)

    async def _members(self, key: str, first: str, last: str) -> list[str]:
        call = self._connection.client.zrangebylex(f"{self._root}v2:{key}", first, last)
        members = cast(list[bytes], await self._connection.within(CALL_SECONDS, call))
        return list(map(bytes.decode, members))

    async def _read(self, hashes: dict[str, Account]) -> Counts:
        """Each hash holds its account for every model."""
        counts: Counts = {}
        found = _page_decoder.decode(await self._run(READ, *hashes))
        for account, fields in zip(hashes.values(), found, strict=True):
            for field, amount in dict(fields).items():
                name, _, model = field.partition(":")
                counts.setdefault(Account(*account[:2], model, *account[3:]), Counter())[name] = (
                    amount
                )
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
