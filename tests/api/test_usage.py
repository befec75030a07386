"""What tenants use, their budgets, and the models that they may use."""

import csv
import datetime
import io

from tests.support.fake_upstream import chunk
from tests.support.server import UNCACHED, bearer, text
from tests.support.waiting import eventually

KEYS = ("--api-key", "shop:s", "--api-key", "007:b", "--admin-key", "ops:root")
ANSWER = (
    200,
    {},
    [chunk("ok", "stop"), {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 10}}],
)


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


def test_usage_waits_for_a_redis_that_is_away(front, fake, redis_server):
    server = front(fake().url, flags=[*KEYS, "--redis-url", redis_server.url])
    redis_server.stop()
    assert text(server.chat("hi", bearer("s"))) == "fake"
    assert usage(server, "s").status_code == 503
    redis_server.start()
    assert eventually(lambda: usage(server, "s").json().get("data"))[0]["requests"] == 1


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
