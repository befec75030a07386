"""What tenants use, their budgets, and the models that they may use."""

import asyncio
import contextlib
import csv
import datetime
import io
import threading

import httpx
import pytest

from tests.support.fake_upstream import chunk, event
from tests.support.server import CHAT, UNCACHED, bearer, text, user
from tests.support.waiting import eventually

KEYS = ("--api-key", "shop:s", "--api-key", "007:b", "--admin-key", "ops:root")
ANSWER = (
    200,
    {},
    [chunk("ok", "stop"), {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 10}}],
)


@contextlib.contextmanager
def shared_stream_whose_payer_left(server, body):
    """The client that remains reads to the end afterwards."""
    with (
        server.http.stream("POST", CHAT, json=body) as payer,
        server.http.stream("POST", CHAT, json=body) as sharer,
    ):
        assert sharer.headers["x-cache"] == "HIT"
        payer.close()
        eventually(lambda: server.metric("requests_total", outcome="cancelled"))
        yield
        sharer.read()


def usage(server, key, **query):
    return server.http.get("/v1/usage", params=query, headers=bearer(key))


def test_usage_is_shared_outlives_a_crash_and_bounds_a_day(front, fake, store_flags, briskgate):
    upstream = fake()
    upstream.rule = lambda _: ANSWER

    def start(**options):
        flags = [*KEYS, *store_flags, "--tokens-per-day", "shop:160"]
        price = {"input": 2, "output": 10}
        return front(upstream.url, name="=remote", price=price, flags=flags, **options)

    one, other = start(wait=False), start()
    one.wait_until_ready()
    for server, key in ((one, "s"), (one, "s"), (one, "b")):
        assert text(server.chat("hi", bearer(key), temperature=0)) == "ok"
    other.chat("hi", bearer("s") | UNCACHED, stream=True)
    assert other.chat("hi", bearer("s"), model="absent").status_code == 404

    today = datetime.datetime.now(datetime.UTC).date()
    expected = {"day": str(today), "tenant": "shop", "model": "=remote", "requests": 3}
    expected |= {"cache_hits": 1, "prompt_tokens": 90, "cached_tokens": 0, "completion_tokens": 30}
    expected |= {"saved_tokens": 40, "cost": 0.00032, "saved_cost": 0.00016}
    expected |= {"cache_write_tokens": 0, "reasoning_tokens": 0}
    eventually(lambda: usage(other, "s").json()["data"] == [expected])
    assert [row["tenant"] for row in usage(other, "root").json()["data"]] == ["007", "shop"]
    assert usage(other, "root", tenant="shop", start=today, end=today).json()["data"] == [expected]
    assert usage(other, "s", start=today + datetime.timedelta(1)).json()["data"] == []
    assert usage(other, "s", tenant="007").status_code == 403
    assert usage(other, "s", start="May").json()["error"]["param"] == "start"
    one.http.headers.update(bearer("root"))
    assert one.metric("tenant_saved_tokens_total", tenant="shop") == 40

    one.process.kill()
    assert text(other.chat("last", bearer("s"))) == "ok"
    other.close()
    refused = (restarted := start()).chat("more", bearer("s"))
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "daily_budget_exceeded")
    assert f"{today + datetime.timedelta(1)} 00:00 UTC" in refused.text
    assert 0 < int(refused.headers["retry-after"]) <= 86400
    assert text(restarted.chat("more", bearer("b"))) == "ok"

    rows = list(csv.DictReader(io.StringIO(briskgate("usage", "--csv", *store_flags).out)))
    assert [(row["tenant"], row["model"]) for row in rows] == [
        ("'007", "'=remote"),
        ("shop", "'=remote"),
    ]
    assert "0.000480" in briskgate("usage", "--tenant", "shop", *store_flags).out


def total(server, name):
    return sum(row[name] for row in usage(server, "root").json()["data"])


async def test_a_burst_on_two_replicas_passes_a_budget_by_at_most_one_request(
    front, fake, store_flags
):
    upstream = fake()
    upstream.socket.listen(512)
    upstream.rule = lambda _: ANSWER
    upstream.distance = 0.05
    flags = [*KEYS, *store_flags, "--tokens-per-day", "shop:1000"]
    servers = [front(upstream.url, flags=flags) for _ in range(2)]

    async def burst(server):
        async with server.async_http() as http:
            body = {"messages": user("hi"), "max_tokens": 10}
            calls = (http.post(CHAT, json=body, headers=bearer("s")) for _ in range(150))
            return [each.status_code for each in await asyncio.gather(*calls)]

    one, other = await asyncio.gather(*map(burst, servers))
    assert set(one + other) == {200, 429}
    # A request that only had to wait for others to settle is not lost to the budget.
    while servers[0].chat("hi", bearer("s"), max_tokens=10).status_code == 200:
        pass
    assert len(upstream.requests) == 25
    eventually(lambda: total(servers[0], "prompt_tokens") == 25 * 30)


def test_an_outage_and_a_crash_neither_reset_a_budget_nor_lose_a_count(
    front, fake, redis_server, tmp_path
):
    upstream = fake()
    upstream.rule = lambda _: ANSWER
    flags = [*KEYS, "--redis-url", redis_server.url, "--data-dir", tmp_path / "data"]

    def start():
        return front(upstream.url, flags=[*flags, "--tokens-per-day", "shop:100"])

    server = start()
    assert text(server.chat("hi", bearer("s"))) == "ok"
    assert total(server, "requests") == 1
    redis_server.call("SAVE")
    redis_server.stop()
    assert [server.chat("hi", bearer("s")).status_code for _ in range(3)] == [200, 200, 429]
    assert usage(server, "s").status_code == 503
    spool = tmp_path / "data"
    eventually(lambda: any('"requests":2' in each.read_text() for each in spool.glob("*/*.json")))
    server.process.kill()

    server = start()
    assert server.chat("hi", bearer("s")).json()["error"]["code"] == "store_unavailable"
    assert text(server.chat("hi", bearer("b"))) == "ok"
    redis_server.start()
    eventually(lambda: server.chat("hi", bearer("s")).status_code == 429)
    assert total(server, "requests") == 4
    eventually(lambda: not list(spool.glob("*/*")))


def test_work_is_charged_whoever_leaves_and_however_it_ends(front, fake, store_flags):
    upstream = fake()
    may_end = threading.Event()

    def held():
        yield event(chunk("a"))
        may_end.wait(60)
        yield event(chunk("b", "stop"))
        yield event(ANSWER[2][1])

    def start():
        return front(upstream.url, price={"input": 1e6, "output": 1e6}, flags=[*KEYS, *store_flags])

    server = start()
    server.http.headers.update(bearer("s"))
    body = {"messages": user("hi"), "temperature": 0, "stream": True}
    upstream.cues.append((200, {}, held()))
    with shared_stream_whose_payer_left(server, body):
        may_end.set()
    assert (total(server, "requests"), total(server, "cost")) == (2, 40)

    may_end.clear()
    upstream.cues.append((200, {}, held()))
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/embeddings", json={"input": "four" * 100}, timeout=0.5)
    eventually(lambda: total(server, "cost") == 140)

    upstream.cues.append((200, {}, held()))
    with server.http.stream("POST", CHAT, json=body | {"messages": user("four" * 200)}):
        watcher = start()
        eventually(lambda: total(watcher, "cost") > 340)
        server.process.kill()
    may_end.set()
    assert total(watcher, "requests") == 4


def test_a_tenant_reaches_only_its_models_by_any_name_or_fallback(front, fake):
    upstream = fake()
    other = {"model": "dear", "aliases": ["gpt"], "upstreams": [fake("dear").url]}
    flags = [*KEYS, "--tenant-models", "shop:cheap"]
    server = front(upstream.url, aliases=["cheap"], fallback="dear", more=[other], flags=flags)
    shop = bearer("s")
    listed = server.http.get("/v1/models", headers=shop).json()["data"]
    assert [each["id"] for each in listed] == ["remote", "cheap"]
    assert text(server.chat("hi", shop)) == text(server.chat("hi", shop, model="remote")) == "fake"
    for refused in (
        server.chat("hi", shop, model="gpt"),
        server.http.post("/v1/embeddings", json={"model": "gpt", "input": "a"}, headers=shop),
        server.http.get("/v1/models/gpt", headers=shop),
        server.http.delete("/v1/cache?model=gpt", headers=shop),
    ):
        assert (refused.status_code, "dear" in refused.text) == (404, False)
    assert "dear" not in server.http.get("/status", headers=shop).text

    upstream.close()
    assert server.chat("hi", shop).status_code == 503
    assert text(server.chat("hi", bearer("b"), model="cheap")) == "dear"
