import asyncio
import json
import random
from collections import Counter

import pytest

from briskgate.gateway.accounts.terms import Terms
from briskgate.store.ledger import (
    FIRST_DAY,
    LAST_DAY,
    MAX_NAMES,
    Account,
    Batch,
    Claim,
    Hold,
    grant,
)
from briskgate.store.redis.connection import Connection
from briskgate.store.redis.ledger import RedisLedger
from briskgate.store.sqlite.database import Database
from briskgate.store.sqlite.ledger import SCHEMA, SqliteLedger

DAYS = [f"2027-01-{day:02}" for day in range(1, 5)]
TOKENS = Terms("tokens", "day")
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
        assert await ledger.hold(writer, TOKENS.period(DAYS[0]), {"t9": claim}) == {
            "t9": Hold(20, held[writer])
        }


async def test_a_month_counts_its_own_days_and_has_its_own_holds(ledger):
    days = {"2026-12-31": 1, "2027-01-01": 20, "2027-01-31": 300, "2027-02-01": 4000}
    await ledger.add(
        Batch("a", 1, {Account(d, "t", "m"): Counter(cost=n) for d, n in days.items()})
    )
    for writer, (span, spent) in enumerate([("day", 300), ("month", 320)]):
        period = Terms("spend", span).period("2027-01-31")
        holds = await ledger.hold(str(writer), period, {"t": Claim(400, 0, 500)})
        assert holds == {"t": Hold(spent, 500)}


async def test_shares_are_bounded_and_a_user_is_forgotten_on_every_day(ledger):
    names = ['a:{b}*"\x00é', *map(str, range(MAX_NAMES + 5))]
    totals = {Account(day, "t", "m"): Counter(requests=5000) for day in DAYS[:2]}
    shares = {a._replace(by="user", who=n): Counter(requests=1) for a in totals for n in names}
    await ledger.add(Batch("one", 1, totals | shares))
    await ledger.add(Batch("one", 2, shares))
    kept = await ledger.shares(DAYS[0], "t", "user")
    assert {a.who: n["requests"] for a, n in kept.items()} == dict.fromkeys(names[:MAX_NAMES], 2)
    await ledger.forget_user("t", names[0])
    for day in DAYS[:2]:
        assert {a.who for a in await ledger.shares(day, "t", "user")} == set(names[1:MAX_NAMES])
    assert await ledger.read() == totals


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
            for part in (json.dumps([*account[1:3], name]), amount)
            if account.day == day
        ]
        redis_server.call("HSET", f"test:{{usage}}:v1:{day}", *fields)
        redis_server.call("ZADD", "test:{usage}:v1:days", 0, day)
    (hold,) = (
        await on_redis().hold("one", TOKENS.period(DAYS[-1]), {"t9": Claim(100, 0, 0)})
    ).values()
    assert (hold.spent, redis_server.call("ZCARD", "test:{usage}:v1:days")) == (20, 3)
    assert await asyncio.gather(on_redis().read(), on_redis().read()) == [COUNTS] * 2
    assert redis_server.call("KEYS", "*:v1:*") == []
