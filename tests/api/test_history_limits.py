"""History that is very large, over its quota, or damaged in the store."""

import contextlib
import sqlite3

import pytest

from tests.support.server import bearer, text, user

LARGE = "x" * 1_500_000
KEYS = ("--api-key", "shop:key-of-the-shop", "--api-key", "bank:key-of-the-bank")
SHOP = bearer("key-of-the-shop")
BANK = bearer("key-of-the-bank")


def error_code(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.fixture
def damage(request, store_flags):
    """Overwrites a field of every history in the store."""

    def overwrite(field):
        garbage = b'{"\xff\x00'
        if store_flags[0] == "--redis-url":
            redis = request.getfixturevalue("redis_server")
            for key in redis.call("KEYS", "*history:*"):
                redis.call("HSET", key, field, garbage)
            return
        with contextlib.closing(sqlite3.connect(store_flags[1] / "history.sqlite3")) as db, db:
            db.execute("UPDATE fields SET value = ? WHERE field = ?", (garbage, field))

    return overwrite


def test_pages_and_prompts_are_bounded_by_bytes(scripted_server):
    http = scripted_server.http
    path = f"/v1/conversations/{http.post('/v1/conversations').json()['id']}"
    ids = []
    for _ in range(12):
        added = http.post(
            f"{path}/items", json={"items": 2 * [{**user(LARGE)[0], "role": "assistant"}]}
        )
        ids += [item["id"] for item in added.json()["data"]]

    query = {"limit": 100, "order": "asc"}
    first = http.get(f"{path}/items", params=query).json()
    second = http.get(f"{path}/items", params=query | {"after": first["last_id"]}).json()
    assert [item["id"] for item in first["data"] + second["data"]] == ids[:6]
    assert second["has_more"]

    conversation = path.rpartition("/")[2]
    refused = http.post("/v1/responses", json={"conversation": conversation})
    assert "over 32 MB" in refused.json()["error"]["message"]
    answered = scripted_server.chat("hi", conversation=conversation)
    assert (text(answered), answered.headers["x-dropped-turns"]) == ("hi", "1")
    assert http.delete(path).json()["deleted"]


def test_a_tenant_over_its_quota_stores_nothing_more_until_it_deletes(replica, store_flags):
    server = replica(*store_flags, *KEYS, "--history-quota-mb", "shop:1")

    def create(size, key=SHOP):
        return server.http.post("/v1/conversations", json={"items": user("x" * size)}, headers=key)

    assert error_code(create(1_100_000)) == (429, "insufficient_quota")
    kept = create(1_047_900).json()["id"]
    assert text(server.chat("one", SHOP, conversation="last")) == "one"  # which takes it past
    refused = server.chat("two", SHOP, conversation="last")
    assert error_code(refused) == (429, "insufficient_quota")
    assert refused.headers["x-should-retry"] == "false"
    assert text(server.chat("not stored", SHOP)) == "not stored"
    assert create(1_100_000, BANK).is_success

    assert server.http.delete(f"/v1/conversations/{kept}", headers=SHOP).is_success
    assert text(server.chat("<recite>", SHOP, conversation="last")) == "one|one|"


def test_history_routes_have_a_rate_limit_apart_from_chats(replica):
    server = replica(*KEYS, "--requests-per-minute", 3)
    paths = ["conversations/a", "conversations/a/items", "responses/a", "responses/a/input_items"]
    statuses = [server.http.get(f"/v1/{path}", headers=SHOP).status_code for path in paths]
    assert statuses == [404, 404, 404, 429]
    assert text(server.chat("hi", SHOP)) == "hi"
    assert server.http.get("/v1/conversations/a", headers=BANK).status_code == 404


def test_a_damaged_record_gives_a_clear_error_and_can_be_deleted(replica, store_flags, damage):
    server = replica(*store_flags)
    http = server.http
    path = "/v1/conversations/chat"
    server.chat("one", conversation="chat")
    answer = http.get(f"{path}/items").json()["first_id"]
    damage("1")
    for failed in (http.get(f"{path}/items"), server.chat("two", conversation="chat")):
        assert error_code(failed) == (500, "damaged")
        assert "Item 2 of this history is damaged" in failed.text
    assert http.delete(f"{path}/items/{answer}").is_success
    assert text(server.chat("<recite>", conversation="chat")) == "one|"

    for field in ("0", "head"):
        server.chat("cached", conversation="chat")
        damage(field)
        assert error_code(http.get(f"{path}/items")) == (500, "damaged")
        assert http.delete(path).json()["deleted"]
        assert http.get(path).status_code == 404
        assert server.chat("cached", conversation="chat").headers["x-cache"] == "MISS"
        http.delete(path)

    response = http.post("/v1/responses", json={"input": "one"}).json()["id"]
    damage(response)
    assert error_code(http.get(f"/v1/responses/{response}")) == (500, "damaged")
    assert http.delete(f"/v1/responses/{response}").json()["deleted"]
    assert http.get(f"/v1/responses/{response}").status_code == 404
    assert "Traceback" not in server.log
