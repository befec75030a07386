import asyncio
import signal

import openai
import pytest

from tests.support.server import CHAT, bearer, events, text, user
from tests.support.waiting import eventually


def system(content):
    return [{"role": "system", "content": content}]


def stored(server, id_):
    items = server.sdk.conversations.items.list(id_, order="asc", limit=100)
    return [item.content[0].text for item in items]


def test_a_chat_sends_only_its_new_message_to_any_replica(replica, store_flags):
    one, other, id_ = replica(*store_flags), replica(*store_flags), "Zoë's chat/№ 1?*"
    assert text(one.chat("one", conversation=id_)) == "one"
    assert events(other.chat("two", conversation={"id": id_}, stream=True))[1]
    assert text(one.chat("<recite>", conversation=id_)) == "one|one|two|two|"
    assert stored(other, id_) == ["one", "one", "two", "two", "<recite>", "one|one|two|two|"]
    assert other.sdk.conversations.retrieve(id_).id == id_


def test_a_chats_system_prompt_is_kept_once_until_another_replaces_it(scripted_server):
    def say(*messages):
        return text(scripted_server.chat("", messages=messages, conversation="system"))

    say(*system("A"), *user("1"))
    say(*system("A"), *user("2"))
    assert stored(scripted_server, "system") == ["A", "1", "1", "2", "2"]
    say(*system("B"), *user("3"))
    assert say(*user("<recite>")) == "B|1|1|2|2|3|3|"


def test_the_sdk_manages_conversations_and_items(replica, store_flags):
    server = replica(*store_flags)
    conversations = server.sdk.conversations
    made = conversations.create(metadata={"topic": "a"}, items=[*system("S"), *user("first")])
    assert conversations.update(made.id, metadata={"topic": "b"}).metadata == {"topic": "b"}
    assert conversations.retrieve(made.id).created_at == made.created_at

    parts = [{"type": "input_text", "text": each} for each in "xy"]
    more = [{"role": "assistant", "content": str(n)} for n in range(150)]
    added = conversations.items.create(made.id, items=[{"role": "user", "content": parts}, *more])
    ids = [item.id for item in added.data]
    assert [
        p.text for p in conversations.items.retrieve(ids[0], conversation_id=made.id).content
    ] == ["x", "y"]
    assert [item.id for item in conversations.items.list(made.id, limit=7)][:-2] == ids[::-1]
    assert [
        item.id for item in conversations.items.list(made.id, order="asc", after=ids[0])
    ] == ids[1:]

    for id_ in ids[2:]:
        conversations.items.delete(id_, conversation_id=made.id)
    assert not conversations.items.list(made.id, limit=4).has_more
    assert text(server.chat("<recite>", conversation=made.id)) == "S|first|x\ny|0|"
    with pytest.raises(openai.NotFoundError):
        conversations.items.retrieve(ids[2], conversation_id=made.id)

    assert conversations.delete(made.id).deleted
    for call in (conversations.retrieve, conversations.delete, conversations.items.list):
        with pytest.raises(openai.NotFoundError):
            call(made.id)
    assert text(server.chat("<recite>", conversation=made.id)) == ""


def test_tenants_share_nothing_and_a_tenants_keys_share_all(replica, redis_server):
    keys = {"BRISKGATE_API_KEY": "a:old, a:new,b:other"}
    server, script = replica("--redis-url", redis_server.url, env=keys), "secret " * 10
    replies = [server.chat(script, bearer(key), conversation="same") for key in ("old", "other")]
    for reply in replies:
        assert reply.headers["x-cache"] == "MISS"
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

    made = server.http.post("/v1/responses", json={"input": "hi"}, headers=bearer("old")).json()
    path = f"/v1/responses/{made['id']}"
    assert [server.http.get(path, headers=bearer(k)).status_code for k in ("new", "other")] == [
        200,
        404,
    ]
    assert server.http.delete("/v1/conversations/same", headers=bearer("other")).is_success
    assert text(server.chat("<recite>", bearer("new"), conversation="same")) == f"{script}|" * 2


def test_a_turn_that_was_reported_complete_survives_kill_9(replica, store_flags):
    for turn in ("one", "two"):
        server = replica(*store_flags)
        body = {"messages": user(turn), "conversation": "c", "stream": True}
        with server.http.stream("POST", CHAT, json=body) as stream:
            next(line for line in stream.iter_lines() if '"finish_reason":"stop"' in line)
            server.process.kill()
    assert stored(replica(*store_flags), "c") == ["one", "one", "two", "two"]


async def test_turns_at_once_through_two_replicas_are_all_stored_whole(replica, store_flags):
    servers, turns = [replica(*store_flags), replica(*store_flags)], [f"t{n:02}" for n in range(24)]
    async with servers[0].async_http() as one, servers[1].async_http() as other:
        replies = await asyncio.gather(
            *(
                (one, other)[n % 2].post(CHAT, json={"messages": user(turn), "conversation": "c"})
                for n, turn in enumerate(turns)
            )
        )
    assert list(map(text, replies)) == turns
    items = stored(servers[0], "c")
    assert items[::2] == items[1::2]
    assert sorted(items[::2]) == turns


def test_a_turn_that_fails_or_is_dropped_stores_nothing(serve_scripted):
    server = serve_scripted(step_seconds=0.01)
    server.chat("kept", conversation="c")
    assert server.chat("a<nan>", conversation="c").status_code == 500
    body = {"messages": user("x" * 300), "conversation": "c", "stream": True}
    with server.http.stream("POST", CHAT, json=body):
        pass
    eventually(lambda: server.metric("requests_total", outcome="cancelled"))
    assert stored(server, "c") == ["kept", "kept"]


def test_a_conversation_deleted_mid_turn_stays_deleted(serve_scripted):
    server = serve_scripted(step_seconds=0.02)
    server.chat("a", conversation="c")
    body = {"messages": user("x" * 80), "conversation": "c", "stream": True}
    with server.http.stream("POST", CHAT, json=body) as stream:
        server.sdk.conversations.delete("c")
        stream.read()
    chunks, done = events(stream)
    assert (done, chunks[-1]["error"]["code"]) == (False, "deleted")
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks[:-1])
    assert server.http.get("/v1/conversations/c").status_code == 404
    history = [*user("a"), {"role": "assistant", "content": "a"}, *user("x" * 80)]
    assert server.chat("", messages=history).headers["x-cache"] == "MISS"


async def test_the_sdk_does_not_repeat_a_turn_that_was_deleted_or_may_be_stored(
    serve_scripted, redis_server
):
    server = serve_scripted("--redis-url", redis_server.url, step_seconds=0.02)

    async def interrupted_turn(letter, interrupt):
        create = server.sdk.with_options(max_retries=2).chat.completions.create
        fields = {"model": "", "messages": user(letter * 60), "extra_body": {"conversation": "c"}}
        turn = asyncio.create_task(asyncio.to_thread(create, **fields))
        await asyncio.to_thread(eventually, lambda: server.workers()[0]["running"])
        interrupt()
        await turn

    server.chat("a", conversation="c")
    with pytest.raises(openai.ConflictError):
        await interrupted_turn("x", lambda: server.sdk.conversations.delete("c"))
    with pytest.raises(openai.InternalServerError):
        await interrupted_turn("y", lambda: redis_server.process.send_signal(signal.SIGSTOP))
    assert server.metric("request_errors_total") == 2


def test_items_can_be_deleted_while_they_are_listed_and_damage_blocks_no_deletion(
    replica, redis_server
):
    conversations = replica("--redis-url", redis_server.url).sdk.conversations
    id_ = conversations.create(items=user("a") * 30).id
    for item in conversations.items.list(id_):
        conversations.items.delete(item.id, conversation_id=id_)
    assert conversations.items.list(id_).data == []

    redis_server.call("HSET", *redis_server.call("KEYS", "*:history:*"), "0", "{")
    with pytest.raises(openai.InternalServerError, match="damaged"):
        conversations.items.list(id_)
    assert conversations.delete(id_).deleted


def test_what_is_deleted_or_expired_leaves_the_disk(replica, tmp_path):
    def on_disk(word):
        return any(word.encode() in file.read_bytes() for file in (tmp_path / "data").iterdir())

    server = replica("--data-dir", tmp_path / "data")
    server.chat("walrus", conversation="whole")
    server.chat("narwhal", conversation="by item")
    response = server.sdk.responses.create(model="", input="beluga")
    assert all(map(on_disk, ["walrus", "narwhal", "beluga"]))

    server.sdk.conversations.delete("whole")
    for item in server.sdk.conversations.items.list("by item").data:
        server.sdk.conversations.items.delete(item.id, conversation_id="by item")
    server.sdk.responses.delete(response.id)
    assert not any(map(on_disk, ["walrus", "narwhal", "beluga"]))

    brief = replica("--data-dir", tmp_path / "data", "--conversation-ttl", 1)
    brief.chat("manatee", {"Cache-Control": "no-store"}, conversation="brief")
    assert on_disk("manatee")
    eventually(lambda: not on_disk("manatee"))


def test_what_is_deleted_leaves_redis(replica, redis_server):
    server = replica("--redis-url", redis_server.url)
    server.chat("walrus", conversation="c")
    server.sdk.responses.create(model="", input="ray", conversation="c")
    response = server.sdk.responses.create(model="", input="beluga")
    assert len(redis_server.call("KEYS", "*history:*")) == 2
    server.sdk.conversations.delete("c")
    server.sdk.responses.delete(response.id)
    assert redis_server.call("KEYS", "*history:*") == []
    assert redis_server.call("KEYS", "*history-index:*default*") == []


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"messages": user("a"), "conversation": "c", "n": 2}, "n"),
        (CHAT, {"messages": user("a"), "conversation": ""}, "conversation"),
        (CHAT, {"messages": user("a"), "conversation": "x" * 257}, "conversation"),
        (CHAT, {"messages": user("a"), "conversation": "a\nb"}, "conversation"),
        (CHAT, {"messages": user("a"), "conversation": "a/items"}, "conversation"),
        ("/v1/completions", {"prompt": "a", "conversation": "c"}, "conversation"),
        ("/v1/conversations", {"metadata": {"a": 1}}, "metadata.a"),
        ("/v1/conversations", {"items": [{"type": 7}]}, "items[0].type"),
        ("/v1/conversations/c/items", {}, "items"),
    ],
)
def test_refusals_name_the_field(scripted_server, path, body, param):
    response = scripted_server.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_bad_query_gets_400(scripted_server):
    response = scripted_server.http.get("/v1/conversations/c/items?limit=101")
    assert (response.status_code, response.json()["error"]["param"]) == (400, "limit")
