"""Finding conversations, and erasing a person."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import aiohttp
import pytest

from tests.support.fake_upstream import chunk, event
from tests.support.server import CHAT, REGENERATE, bearer, cached_tokens, text, user
from tests.support.waiting import eventually

ANA = "ana/ä @example.com"


@pytest.fixture
def server(replica, store_flags):
    server = replica(*store_flags, "--api-key", "unused", "--api-key", "other:key")
    server.http.headers.update(bearer("unused"))
    return server


def listed(server, headers=None, **query):
    response = server.http.get("/v1/conversations", params=query, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def ids(server, headers=None, **query):
    return [each["id"] for each in listed(server, headers, **query)["data"]]


def test_conversations_are_listed_in_pages_by_user_and_metadata(server):
    for number in range(5):
        server.chat("hi", conversation=f"c{number}", user=ANA if number % 2 else "bo")
    server.chat("hi", bearer("key"), conversation="theirs", user=ANA)
    server.sdk.responses.create(input="hi", user=ANA)
    for id_, team in (("c0", "red"), ("c1", "red"), ("c3", "red"), ("c3", "blue")):
        server.sdk.conversations.update(id_, metadata={"team": team, "a]b": "é"})

    assert ids(server) == ["c4", "c3", "c2", "c1", "c0"]
    assert ids(server, order="asc", after="c1", limit=2) == ["c2", "c3"]
    assert ids(server, user=ANA) == ["c3", "c1"]
    assert ids(server, **{"metadata[team]": "red"}) == ["c1", "c0"]
    assert ids(server, user=ANA, **{"metadata.team": "red", "metadata[a]b]": "é"}) == ["c1"]
    assert ids(server, bearer("key")) == ["theirs"]
    assert server.http.get("/v1/conversations?usr=bo").json()["error"]["param"] == "usr"

    page = listed(server, limit=2)
    assert (page["has_more"], page["last_id"], page["data"][1]["user"]) == (True, "c3", ANA)
    server.sdk.conversations.delete("c3")
    assert server.http.get("/v1/conversations?after=c3").status_code == 404
    rest = listed(server, cursor=page["next_cursor"], limit=3)
    assert ([each["id"] for each in rest["data"]], rest["has_more"]) == (["c2", "c1", "c0"], False)


def test_erasing_a_person_takes_all_of_theirs_and_nothing_else(server):
    def is_cached(message, headers=None):
        return (
            server.chat(message, {"Cache-Control": "no-store"} | (headers or {})).headers["x-cache"]
            == "HIT"
        )

    def exists(response):
        return server.http.get(f"/v1/responses/{response.id}").status_code == 200

    respond = server.sdk.responses.create
    server.chat("stored", conversation="hers", safety_identifier=ANA)
    server.http.post("/v1/conversations", json={"user": ANA})
    server.chat("kept", conversation="his", user="bo")
    server.chat("stateless", user=ANA)
    server.chat("stateless", bearer("key"), user=ANA, conversation="theirs")
    seed = respond(input="seed")
    hers = respond(input="hers", previous_response_id=seed.id, user=ANA)
    next_of_hers = respond(input="more", previous_response_id=hers.id)
    his = respond(input="his", previous_response_id=seed.id, user="bo")
    alone = respond(input="alone", user=ANA)
    in_conversation = respond(input="in", conversation="hers")
    respond(input="unstored", previous_response_id=alone.id, store=False)
    server.chat("his first", user="bo")
    assert text(server.chat("his first", user=ANA)) == "his first"
    assert is_cached("stateless")
    assert server.chat("hi", user=7).json()["error"]["param"] == "user"

    erased = server.http.delete(f"/v1/users/{ANA}").json()
    assert (erased["id"], erased["conversations"], erased["responses"]) == (ANA, 2, 4)
    assert erased["cached_replies"] == 8
    assert not any(map(exists, (hers, next_of_hers, alone, in_conversation)))
    assert all(map(exists, (seed, his)))
    assert ids(server) == ["his"]
    assert [is_cached(each) for each in ("stateless", "stored", "kept")] == [False, False, True]
    assert is_cached("stateless", bearer("key"))
    assert ids(server, bearer("key"), user=ANA) == ["theirs"]

    again = server.http.delete(f"/v1/users/{ANA}").json()
    assert (again["conversations"], again["responses"], again["cached_replies"]) == (0, 0, 0)
    assert server.http.delete("/v1/users/bo?tenant=other").status_code == 400
    assert text(server.chat("new", conversation="hers", user=ANA)) == "new"


def test_an_erasure_that_cannot_reach_the_cache_says_so(replica, redis_server):
    server = replica("--cache-redis-url", redis_server.url)
    server.chat("hi", conversation="hers", user="ana")
    redis_server.stop()
    assert "Call again" in server.http.delete("/v1/users/ana").json()["error"]["message"]
    assert ids(server) == []
    redis_server.start()
    eventually(lambda: server.http.delete("/v1/users/ana").status_code == 200)


def stored_replies(store_flags, request):
    if store_flags[0] == "--redis-url":
        return request.getfixturevalue("redis_server").call(
            "ZCARD", "briskgate:{responses}:v1:#expiry"
        )
    with closing(sqlite3.connect(store_flags[1] / "cache-v1.sqlite3")) as database:
        return database.execute("SELECT count(*) FROM entries").fetchone()[0]


async def test_nothing_of_a_burst_outlives_an_erasure_through_another_gateway(
    front, fake, store_flags, request
):
    upstream = fake()
    upstream.socket.listen(512)
    one, other = (front(upstream.url, flags=store_flags) for _ in range(2))

    async def hits(server, headers=None, **fields):
        async def is_hit(n):
            body = {"messages": user(str(n)), "temperature": 0, **fields}
            async with http.post(CHAT, json=body, headers=headers) as reply:
                await reply.read()
                return reply.headers["x-cache"] == "HIT"

        # The pool of httpx takes time in the square of the requests that wait for it.
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as http:
            return sum(await asyncio.gather(*map(is_hit, range(400))))

    await hits(one, user="ana")
    assert other.http.delete("/v1/users/ana").json()["cached_replies"] > 0
    assert await hits(one, {"Cache-Control": "no-store"}, user="ana") == 0
    eventually(lambda: stored_replies(store_flags, request) == 0)


def test_a_reply_under_way_on_another_gateway_is_neither_stored_nor_shared(
    front, fake, store_flags, request
):
    upstream = fake()
    one, other = (front(upstream.url, flags=store_flags) for _ in range(2))
    may_end = threading.Event()

    def held():
        yield event(chunk("old"))
        may_end.wait(60)
        yield event(chunk("", "stop"))

    upstream.cues += [(200, {}, held()) for _ in range(3)]
    hers = {"user": "ana", "temperature": 0}
    with ThreadPoolExecutor() as threads:
        chat = threads.submit(one.chat, "a", **hers)
        turn = threads.submit(one.chat, "b", conversation="new", **hers)
        response = threads.submit(one.http.post, "/v1/responses", json={"input": "c", **hers})
        eventually(lambda: len(upstream.requests) == 3)
        assert other.http.delete("/v1/users/ana").json()["deleted"]
        assert text(one.chat("a", {"Cache-Control": "no-store"}, **hers)) == "fake"
        may_end.set()
    assert text(chat.result()) == "old"
    assert [each.result().json()["error"]["code"] for each in (turn, response)] == ["deleted"] * 2
    assert ids(other) == []
    one.close()  # which finishes its writes
    assert stored_replies(store_flags, request) == 0


def test_an_erasure_reaches_a_gateway_that_has_a_cache_of_its_own(front, fake, start_redis):
    history, cache = start_redis(), start_redis()
    upstream = fake()
    one = front(upstream.url, flags=["--redis-url", history.url, "--cache-redis-url", cache.url])
    other = front(upstream.url, flags=["--redis-url", history.url])

    def ask():
        return one.chat("hi", user="ana", temperature=0).headers["x-cache"]

    ask()
    (tag,) = eventually(lambda: cache.call("KEYS", "*#tagged:*"))
    cache.call("DEL", tag)  # as a full Redis would evict it
    other.http.delete("/v1/users/ana")
    assert ask() == "MISS"
    eventually(lambda: ask() == "HIT")
    other.http.delete("/v1/users/ana")
    eventually(lambda: not cache.call("ZCARD", "briskgate:{responses}:v1:#expiry"))


def test_no_kv_from_before_an_erasure_is_reused_or_restored(replica, store_flags, request):
    flags = (*store_flags, "--api-key", "k", "--api-key", "other:o")
    one, other = replica(*flags), replica(*flags)

    def reused(server, key):
        return cached_tokens(server.chat("secret " * 20, bearer(key) | REGENERATE, user="ana"))

    assert [reused(one, key) > 100 for key in "kkoo"] == [False, True, False, True]
    if store_flags[0] == "--redis-url":
        blocks = request.getfixturevalue("redis_server").call
        eventually(lambda: blocks("KEYS", "*{context}:v1:default:*"))
    other.http.delete("/v1/users/ana", headers=bearer("k"))
    assert [reused(one, key) > 100 for key in "kko"] == [False, True, True]
    one.http.delete("/v1/users/ana", headers=bearer("k"))
    assert reused(other, "k") == 0
