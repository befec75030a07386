"""Budgets of money, and usage by key and by user."""

import asyncio
import csv
import io
import threading

import httpx
import pytest

from briskgate.configuration import configure
from briskgate.errors import StartupError
from briskgate.settings.types import by_tenant
from tests.api.test_usage import ANSWER, shared_stream_whose_payer_left, total, usage
from tests.support.fake_upstream import chunk, event
from tests.support.server import CHAT, bearer, text, user
from tests.support.waiting import eventually

KEYS = ("--api-key", "shop:s label=web", "--api-key", "shop:t", "--admin-key", "ops:root")
PRICE = {"input": 1000, "output": 7000}  # so that ANSWER costs 0.1


@pytest.mark.parametrize(("span", "code"), [("day", "daily"), ("month", "monthly")])
async def test_a_burst_passes_a_budget_by_at_most_a_request_and_what_is_free_goes_on(
    span, code, front, fake, store_flags
):
    upstream = fake()
    upstream.socket.listen(512)
    upstream.rule = lambda _: ANSWER
    upstream.distance = 0.05
    free = {"model": "free", "price": {"input": 0}, "upstreams": [fake("free").url]}
    flags = [*KEYS, *store_flags, f"--spend-per-{span}", "shop:2.45"]
    servers = [front(upstream.url, price=PRICE, more=[free], flags=flags) for _ in range(2)]
    first = servers[0]
    first.chat("often asked", bearer("s"), model="remote", temperature=0)

    async def burst(server):
        async with server.async_http() as http:
            body = {"model": "remote", "messages": user("hi"), "max_tokens": 10}
            calls = (http.post(CHAT, json=body, headers=bearer("s")) for _ in range(100))
            return [each.status_code for each in await asyncio.gather(*calls)]

    one, other = await asyncio.gather(*map(burst, servers))
    assert set(one + other) == {200, 429}
    while (
        refused := first.chat("hi", bearer("s"), model="remote", max_tokens=10)
    ).status_code == 200:
        pass
    assert len(upstream.requests) == 25
    assert refused.json()["error"]["code"] == f"{code}_budget_exceeded"
    assert f"2.45 to spend a {span}" in refused.text
    embedded = first.http.post(
        "/v1/embeddings", json={"model": "remote", "input": "a"}, headers=bearer("s")
    )
    assert embedded.status_code == 429
    assert (
        first.chat("often asked", bearer("s"), model="remote", temperature=0).headers["x-cache"]
        == "HIT"
    )
    assert text(first.chat("hi", bearer("s"), model="free")) == "free"
    eventually(lambda: total(first, "cost") == 2.5)
    first.http.headers.update(bearer("root"))
    share = first.metric("budget_used_ratio", tenant="shop", budget=f"spend_per_{span}")
    assert share == pytest.approx(2.5 / 2.45)


def test_a_reservation_covers_a_schema_and_lasts_while_others_share_the_reply(front, fake):
    upstream = fake()
    may_end = threading.Event()

    def held():
        yield event(chunk("{"))
        may_end.wait(60)
        yield from map(event, [chunk("}", "stop"), ANSWER[2][1]])

    server = front(upstream.url, price=PRICE, flags=["--spend-per-day", 10])
    schema = {"name": "s", "schema": {"type": "object", "description": "long " * 4000}}
    body = {"messages": user("hi"), "temperature": 0, "max_tokens": 2, "stream": True}
    body["response_format"] = {"type": "json_schema", "json_schema": schema}
    upstream.cues.append((200, {}, held()))
    with shared_stream_whose_payer_left(server, body):
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(CHAT, json={"messages": user("other")}, timeout=1)
        assert len(upstream.requests) == 1
        may_end.set()
    assert server.chat("other").status_code == 200


def test_amounts_as_people_write_them_and_a_model_with_no_price(tmp_path):
    def read(limits, more=""):
        models = "[{model: a, upstreams: ['http://a'], price: {input: 1}}, {model: b, upstreams: ['http://b']}]"
        (tmp_path / "c.yaml").write_text(f"models: {models}\nspend_per_day: {limits}\n{more}")
        return by_tenant(configure({"config": tmp_path / "c.yaml"}).settings.spend_per_day, 10**9)

    granted = "tenant_models: [shop:a, '42:a']"
    assert read("[shop:0.10, 42:30.5]", granted) == {"shop": 10**8, "42": 305 * 10**8}
    for limits in ("12.5", "[0.00001]", "[shop:1]", "3"):
        with pytest.raises(StartupError, match="b has no price"):
            read(limits)
    for limits in ("0", "$5", "[shop:-1]", "'shop:'", ".nan"):
        with pytest.raises(StartupError, match="an amount is"):
            read(limits, granted)


def test_usage_by_key_and_user_outlives_a_backup_and_loses_an_erased_name(
    front, fake, store_flags, briskgate, tmp_path
):
    upstream = fake()
    upstream.rule = lambda _: ANSWER
    one, other = (front(upstream.url, price=PRICE, flags=[*KEYS, *store_flags]) for _ in range(2))
    for key, name in [("s", "ana"), ("s", "ana"), ("t", "=bo\x1b[2J"), ("t", None)]:
        one.chat("hi", bearer(key), user=name)

    def split(by, server=one):
        return {row[by]: row["requests"] for row in usage(server, "s", group_by=by).json()["data"]}

    assert split("key") == {"web": 2, "e3b98a4d": 2}
    assert split("user") == {None: 1, "=bo\x1b[2J": 1, "ana": 2}
    assert usage(one, "s", group_by="model").status_code == 400
    printed = briskgate("usage", "--csv", "--group-by", "user", *store_flags).out
    rows = [(row["user"], row["cost"]) for row in csv.DictReader(io.StringIO(printed))]
    assert rows == [("", "0.1"), ("'=bo\x1b[2J", "0.1"), ("ana", "0.2")]
    assert "\x1b" not in briskgate("usage", "--group-by", "user", *store_flags).out
    copy = ("--data-dir", tmp_path / "copy")
    briskgate("backup", "all", *store_flags)
    briskgate("restore", "all", *copy)
    assert briskgate("usage", "--csv", "--group-by", "user", *copy).out == printed

    may_end = threading.Event()

    def held():
        yield event(chunk("a"))
        may_end.wait(60)
        yield from map(event, ANSWER[2])

    upstream.cues.append((200, {}, held()))
    body = {"messages": user("hi"), "user": "ana", "stream": True}
    with one.http.stream("POST", CHAT, json=body, headers=bearer("s")) as stream:
        assert other.http.delete("/v1/users/ana", headers=bearer("s")).status_code == 200
        may_end.set()
        stream.read()
    assert split("user") == split("user", other) == {None: 4, "=bo\x1b[2J": 1}
    assert total(other, "cost") == 0.5
