"""The ledger of usage on Redis: a hash for each day, and a sorted set of the days."""

from collections import Counter
from typing import cast

import msgspec

from briskgate.store.contracts import FIRST_DAY, LAST_DAY, Account, Counts
from briskgate.store.redis.connection import Connection

CALL_SECONDS = 2.0
WRITER_SECONDS = 7 * 86400

# ARGV is the keys' prefix, the command, a writer and its serial, and then a day, field and amount
# for each count. A full Redis refuses only a script's first write, so it takes all or none.
WRITE = f"""
local prefix, command, writer, serial = unpack(ARGV, 1, 4)
if writer ~= '' then
  if redis.call('GET', prefix .. writer) == serial then return end
  redis.call('SET', prefix .. writer, serial, 'EX', {WRITER_SECONDS})
end
for i = 5, #ARGV, 3 do
  redis.call('ZADD', KEYS[1], 0, ARGV[i])
  redis.call(command, prefix .. ARGV[i], ARGV[i + 1], ARGV[i + 2])
end
"""
_field_decoder = msgspec.json.Decoder(tuple[str, str, str])  # tenant, model, name


class RedisLedger:
    def __init__(self, connection: Connection, prefix: str) -> None:
        self._connection = connection
        self._prefix = f"{prefix}{{usage}}:v1:"
        self._days = f"{self._prefix}days"
        self._script = connection.client.register_script(WRITE)

    async def add(self, writer: str, serial: int, counts: Counts) -> None:
        await self._write(["HINCRBY", f"writer:{writer}", serial], counts)

    async def replace(self, counts: Counts) -> None:
        await self._write(["HSET", "", 0], counts)

    async def read(self, first_day: str = FIRST_DAY, last_day: str = LAST_DAY) -> Counts:
        redis = self._connection.client
        within = self._connection.within
        days = await within(
            CALL_SECONDS, redis.zrangebylex(self._days, f"[{first_day}", f"[{last_day}")
        )
        counts: Counts = {}
        for day in map(bytes.decode, cast(list[bytes], days)):
            fields = await within(CALL_SECONDS, redis.hgetall(self._prefix + day))
            for field, amount in fields.items():
                tenant, model, name = _field_decoder.decode(field)
                counts.setdefault(Account(day, tenant, model), Counter())[name] = int(amount)
        return counts

    async def _write(self, header: list[str | int], counts: Counts) -> None:
        arguments: list[str | int | bytes] = [self._prefix, *header]
        for (day, tenant, model), each in counts.items():
            for name, amount in each.items():
                arguments += [day, msgspec.json.encode((tenant, model, name)), amount]
        await self._connection.within(CALL_SECONDS, self._script([self._days], arguments))
