import pytest

from tests.support.server import UNCACHED, cached_tokens, text, user

SYSTEM = [{"role": "system", "content": "SYS"}]


def turn(n):
    """36 tokens, with its echo."""
    return f"question num {n:03}"


def history(turns):
    return [{"role": role, "content": turn(n)} for n in turns for role in ("user", "assistant")]


def dropped(response):
    return int(response.headers["x-dropped-turns"])


def recital(messages):
    return "".join(f"{message['content']}|" for message in messages)


@pytest.mark.parametrize("stream", [False, True])
def test_whole_old_turns_go_and_are_counted(replica, stream):
    server = replica("--max-prompt-tokens", 300)
    messages = SYSTEM + history(range(100)) + user("<recite>")
    first = server.chat("", messages=messages, stream=stream)
    hit = server.chat("", messages=messages)
    assert (hit.headers["x-cache"], dropped(hit)) == ("HIT", dropped(first))
    assert text(hit) == recital(SYSTEM + history(range(dropped(hit), 100)))
    assert 110 < hit.json()["usage"]["prompt_tokens"] <= 300


def test_the_default_budget_leaves_room_for_the_reply(scripted_server):
    messages = history(range(25)) + user("hi")  # 905 tokens of 1,024
    limits = {None: True, 119: False, 120: True, 10**6: True}
    replies = {n: scripted_server.chat("", messages=messages, max_tokens=n) for n in limits}
    assert {n: dropped(reply) > 0 for n, reply in replies.items()} == limits


def test_room_for_the_reply_never_refuses(scripted_server):
    long = scripted_server.chat("", messages=history(range(3)) + user("x" * 1000), max_tokens=500)
    assert (dropped(long), text(long)) == (3, "x" * 21)
    messages = history(range(25)) + user("hi")
    whole = scripted_server.chat("", messages=messages, max_tokens=500, truncation="disabled")
    assert (dropped(whole), text(whole)) == (0, "hi")


def test_refusals(scripted_server):
    long = history(range(40)) + user("hi")
    for response in (
        scripted_server.chat("", messages=long, truncation="disabled"),
        scripted_server.chat("", messages=history(range(2)) + user("x" * 1100), stream=True),
        scripted_server.http.post("/v1/responses", json={"input": long}),
    ):
        assert response.status_code == 400
        assert response.json()["error"]["code"] == "context_length_exceeded"
    assert dropped(
        scripted_server.http.post("/v1/responses", json={"input": long, "truncation": "auto"})
    )


def test_stored_and_resent_histories_are_cut_alike_and_seldom(replica, store_flags):
    server = replica(*store_flags, "--max-prompt-tokens", 500)
    cuts, reused, total, previous = [], 0, 0, None
    for n in range(60):
        new = (SYSTEM if n == 0 else []) + user(turn(n))
        kept = server.chat("", UNCACHED, messages=new, conversation="c")
        resent = server.chat("", UNCACHED, messages=SYSTEM + history(range(n)) + user(turn(n)))
        body = {"input": new, "truncation": "auto", "previous_response_id": previous}
        chained = server.http.post("/v1/responses", json=body)
        previous = chained.json()["id"]
        assert dropped(kept) == dropped(resent) == dropped(chained)
        cuts.append(dropped(kept))
        reused, total = reused + cached_tokens(kept), total + kept.json()["usage"]["prompt_tokens"]
    assert 5 <= len(set(cuts)) <= 8
    assert reused / total > 0.8

    assert server.chat("hi", conversation="c", truncation="disabled").status_code == 400
    last = server.chat("<recite>", conversation="c")
    assert text(last) == recital(SYSTEM + history(range(dropped(last), 60)))


def test_dropped_turns_come_back_under_a_larger_budget(scripted_server):
    id_ = scripted_server.sdk.conversations.create(items=history(range(20))).id
    limits = (500, 20)
    replies = [scripted_server.chat("hi", conversation=id_, max_tokens=n) for n in limits]
    assert [dropped(reply) > 0 for reply in replies] == [True, False]


def test_dropped_turns_come_back_when_what_crowded_them_out_is_gone(scripted_server):
    conversations = scripted_server.sdk.conversations
    id_ = conversations.create(items=history(range(5))).id

    def drops(**fields):
        body = {"input": "hi", "conversation": id_, "truncation": "auto"} | fields
        return dropped(scripted_server.http.post("/v1/responses", json=body)) > 0

    assert [drops(instructions="i" * 700), drops(), drops(input="x" * 700)] == [True, False, True]
    for item in conversations.items.list(id_, limit=2).data:
        conversations.items.delete(item.id, conversation_id=id_)
    assert not drops()


def test_a_system_message_stays_with_the_turn_that_it_opens(scripted_server):
    id_ = scripted_server.sdk.conversations.create(items=user("x" * 900)).id
    create = scripted_server.sdk.responses.create
    create(model="", input=SYSTEM + user("hi"), conversation=id_, truncation="auto")
    assert text(scripted_server.chat("<recite>", conversation=id_)) == "SYS|hi|hi|"


def test_a_turn_reads_no_more_of_a_long_history_than_of_a_short_one(replica, redis_server):
    server = replica("--redis-url", redis_server.url, "--context-cache-mb", 0)

    def reads(turns):
        id_ = server.sdk.conversations.create(items=history(n % 1000 for n in range(turns))).id
        server.chat("first", conversation=id_)
        redis_server.call("CONFIG", "RESETSTAT")
        reply = server.chat("second", conversation=id_)
        assert turns - 22 <= dropped(reply) <= turns - 8
        return redis_server.call("INFO", "commandstats")["cmdstat_hget"]["calls"]

    assert reads(40) < 100
    assert reads(4000) < 100
