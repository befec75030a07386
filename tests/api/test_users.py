"""Finding conversations, and erasing a person."""

import pytest

from tests.support.server import bearer, text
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
    assert is_cached("stateless")

    erased = server.http.delete(f"/v1/users/{ANA}").json()
    assert (erased["id"], erased["conversations"], erased["responses"]) == (ANA, 2, 4)
    assert erased["cached_replies"] == 4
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
