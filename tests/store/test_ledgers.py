import asyncio
import json
import random
from collections import Counter

import pytest

from briskgate.store.ledger import FIRST_DAY, LAST_DAY, Account, Batch, Claim, Hold, grant
from briskgate.store.redis.connection import Connection
from briskgate.store.redis.ledger import RedisLedger
from briskgate.store.sqlite.database import Database
from briskgate.store.sqlite.ledger import SCHEMA, SqliteLedger

DAYS = [f"2027-01-{day:02}" for day in range(1, 5)]
COUNTS = {
    Account(day, f"t{tenant}", model): Counter(prompt_tokens=tenant + 1, cost=10**17 + tenant)
    for day in DAYS
    for tenant in range(130)
    for model in ("a", 'b:"é"')
}


@pytest.fixture
async def on_redis(redis_server):
    connection = Connection(redis_server.url)
    yield lambda: RedisLedger(connection, "test:")
    await connection.close()


@pytest.fixture
async def ledger(store_url, tmp_path):
    if store_url:
        place = Connection(store_url)
        yield RedisLedger(place, "test:")
    else:
        place = Database(tmp_path / "ledger", lambda db: db.executescript(SCHEMA))
        yield SqliteLedger(place)
    await place.close()


async def test_pages_hold_just_the_rows_asked_for_in_order(ledger):
    await ledger.add(Batch("one", 1, COUNTS))
    for tenant, first, last in ((None, FIRST_DAY, LAST_DAY), ("t1", *DAYS[1:3]), ("x", *DAYS[:2])):
        pages = [sorted(page.items()) async for page in ledger.pages(tenant, first, last)]
        wanted = [
            a for a in sorted(COUNTS) if first <= a.day <= last and tenant in (None, a.tenant)
        ]
        assert [row for page in pages for row in page] == [(each, COUNTS[each]) for each in wanted]
        assert all(len(page) <= 500 for page in pages)


async def test_a_hold_leaves_out_what_is_spent_and_what_others_hold(ledger):
    await ledger.add(Batch("one", 1, COUNTS))
    draw = random.Random(0).randrange
    held = dict.fromkeys("abc", 0)
    for writer in "abc" * 30:
        claim = Claim(draw(2000), used := draw(400), used + draw(400))
        held[writer] = grant(claim, 20 + sum(held.values()) - held[writer])
        assert await ledger.hold(writer, DAYS[0], {"t9": claim}) == {"t9": Hold(20, held[writer])}


async def test_a_batch_that_is_sent_again_counts_once(on_redis):
    ledger = on_redis()
    for serial in (1, 2, 2, 1):
        await ledger.add(Batch("one", serial, COUNTS))
    assert await ledger.read() == {account: each + each for account, each in COUNTS.items()}


async def test_format_1_moves_once_though_replicas_start_together(on_redis, redis_server):
    for day in DAYS:
        fields = [
            part
            for account, counts in COUNTS.items()
            for name, amount in counts.items()
            for part in (json.dumps([*account[1:], name]), amount)
            if account.day == day
        ]
        redis_server.call("HSET", f"test:{{usage}}:v1:{day}", *fields)
        redis_server.call("ZADD", "test:{usage}:v1:days", 0, day)
    (hold,) = (await on_redis().hold("one", DAYS[-1], {"t9": Claim(100, 0, 0)})).values()
    assert (hold.spent, redis_server.call("ZCARD", "test:{usage}:v1:days")) == (20, 3)
    assert await asyncio.gather(on_redis().read(), on_redis().read()) == [COUNTS] * 2
    assert redis_server.call("KEYS", "*:v1:*") == []
