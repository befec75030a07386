"""The semantic cache, with the real encoder. The scripted model says a question back, so a reply
shows which question it was made for."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.encoders import EMBEDDER, RERANKER
from tests.support.fake_upstream import chunk
from tests.support.server import CHAT, Server, bearer, events, text, user
from tests.support.waiting import eventually

SEMANTIC = ("--cache-matching", "semantic")
ASKED = "How do I reset my password?"
REWORDED = "how can i reset my password"
TOOL = {"type": "function", "function": {"name": "reset", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def shared(scripted_model, cache_dir, tmp_path_factory):
    flags = ["--model", scripted_model, *SEMANTIC, "--api-key", "unused", "--api-key", "other:key"]
    with Server(tmp_path_factory.mktemp("server"), cache_dir, *flags, scripted=True) as server:
        server.http.headers.update(bearer("unused"))
        yield server.wait_until_ready()


@pytest.fixture
def server(shared):
    shared.http.delete("/v1/cache")
    return shared


def test_a_rewording_gets_the_earlier_reply_and_an_opposite_does_not(server):
    assert "x-cache-similarity" not in server.chat(ASKED).headers
    hit = server.chat(REWORDED)
    assert (text(hit), hit.headers["x-cache"]) == (ASKED, "HIT")
    assert 0.9 < float(hit.headers["x-cache-similarity"]) < 1
    chunks, _ = events(server.chat(ASKED.rstrip("?"), stream=True))
    assert "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks) == ASKED
    assert "x-cache-similarity" not in server.chat(ASKED).headers
    assert server.metric("response_cache_requests_total", cache="semantic") == 2

    server.chat("How do I turn it on?")
    missed = server.chat("How do I turn it off?")
    assert (text(missed), missed.headers["x-cache"]) == ("How do I turn it off?", "MISS")
    assert len(server.http.get("/v1/models").json()["data"]) == 1  # the encoder is not served


def test_a_loose_rewording_stops_hitting_once_other_questions_crowd_around_it(server):
    def ask(question, control="no-cache"):
        return text(server.chat(question, {"Cache-Control": control}, max_tokens=200))

    asked = "How long does it take for a parcel to be delivered to my house?"
    reworded = "I was wondering how long parcel delivery to my house takes. Thank you!"
    ask(asked)
    eventually(lambda: ask(reworded, "no-store") == asked)
    for number in range(20):
        ask(f"How long does it take for parcel {number} to be delivered to my house?")
        ask(f"Who composed symphony {number}?")
    eventually(lambda: ask(reworded, "no-store") == reworded and "crowded" in server.log)
    eventually(lambda: ask(asked.lower(), "no-store") == asked)


def test_only_the_last_message_may_differ(server):
    server.chat(ASKED)
    earlier = [*user("Hi"), {"role": "assistant", "content": "Hello"}]
    for fields in (
        {"messages": [{"role": "system", "content": "Be brief."}, *user(REWORDED)]},
        {"messages": earlier + user(REWORDED)},
        {"messages": [{"role": "user", "name": "ana", "content": REWORDED}]},
        {"tools": [TOOL]},
        {"max_tokens": 99},
        {"temperature": 0.5, "seed": 1},
        {"headers": bearer("key")},
    ):
        assert server.chat(REWORDED, **fields).headers["x-cache"] == "MISS", fields
    assert text(server.chat(REWORDED)) == ASKED


def test_a_question_that_the_encoder_would_cut_short_is_never_matched(server):
    long = "Is it" + " a" * 300
    server.chat(f"{long}?", max_tokens=5)
    eventually(lambda: server.metric("semantic_cache_lookups_total", outcome="too_long"))
    assert server.chat(long, max_tokens=5).headers["x-cache"] == "MISS"


def test_cache_control_purges_and_deleted_history_apply(server):
    def is_hit():
        return text(server.chat(REWORDED, {"Cache-Control": "no-store"})) == ASKED

    server.chat(ASKED, {"Cache-Control": "no-store"})
    assert not is_hit()
    server.chat(ASKED, {"Cache-Control": "no-cache"})
    assert is_hit()
    assert (
        server.chat(REWORDED, {"Cache-Control": "no-cache, no-store"}).headers["x-cache"]
        == "BYPASS"
    )
    server.http.delete("/v1/cache")
    assert not is_hit()

    server.chat(ASKED, conversation="mine")
    assert text(server.chat(REWORDED, conversation="yours")) == ASKED
    server.http.delete("/v1/conversations/mine")
    assert text(server.chat(REWORDED, conversation="theirs")) == REWORDED


def test_a_question_is_erased_even_if_its_reply_was_never_stored(replica, tmp_path):
    server = replica(*SEMANTIC, "--response-cache-mb", "0.0001", "--data-dir", tmp_path)

    def questions():
        with closing(sqlite3.connect(tmp_path / "questions-v1.sqlite3")) as database:
            return database.execute("SELECT count(*) FROM entries").fetchone()[0]

    server.chat(ASKED, user="ana")
    eventually(questions)
    assert server.http.delete("/v1/users/ana").json()["cached_replies"] == 0
    assert questions() == 0


def test_a_slow_encoder_means_a_miss(server):
    server.chat(ASKED)
    assert text(server.chat(REWORDED)) == ASKED
    (worker,) = (each for each in server.workers() if each["model"] == EMBEDDER)
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        assert text(server.chat(REWORDED, {"Cache-Control": "no-store"})) == REWORDED
    finally:
        os.kill(worker["pid"], signal.SIGCONT)
    assert server.metric("semantic_cache_lookups_total", outcome="encoder_failed")
    eventually(lambda: text(server.chat(REWORDED, {"Cache-Control": "no-store"})) == ASKED)


def test_replicas_share_an_upstreams_replies_but_not_its_tool_calls(front, fake, store_flags):
    upstream = fake()
    one, other = (front(upstream.url, flags=[*SEMANTIC, *store_flags], wait=False) for _ in "12")
    fields = {"temperature": 0, "tools": [TOOL]}
    call = {"index": 0, "id": "a", "function": {"name": "reset", "arguments": "{}"}}
    upstream.cues.append((200, {}, [chunk(None, "tool_calls", tool_calls=[call])]))
    assert "reset" in one.wait_until_ready().chat(ASKED, **fields).text
    assert one.chat(REWORDED, **fields).headers["x-cache"] == "MISS"

    other.wait_until_ready()
    eventually(lambda: other.metric("semantic_cache_entries") == 1)
    parts = [{"role": "user", "content": [{"type": "text", "text": f"Hi! {REWORDED}?"}]}]
    hit = other.http.post(CHAT, json={"messages": parts, **fields})
    assert (text(hit), hit.headers["x-cache"]) == ("fake", "HIT")
    assert len(upstream.requests) == 2
    one.http.delete("/v1/cache")
    assert other.http.post(CHAT, json={"messages": parts, **fields}).headers["x-cache"] == "MISS"


def test_an_encoder_of_another_kind_stops_the_start(replica):
    server = replica(*SEMANTIC, "--semantic-model", RERANKER, wait=False)
    assert server.process.wait(120) == 1
    assert server.logs("gives no embeddings")


def test_replay_counts_hits_and_wrong_hits_by_threshold(briskgate, tmp_path):
    rows = [
        (ASKED, "password"),
        (REWORDED, "Password"),
        ("Where is my parcel?", "delivery"),
        ("Where is my parcel now?", "tracking"),
        ("How do I turn it on?", "on"),
        ("How do I turn it off?", "off"),
    ]
    (tmp_path / "faq.csv").write_text("question;intent\n" + "\n".join(map(";".join, rows)))
    printed = briskgate("replay", "faq.csv", "--threshold", 0.8, "--threshold", 1).out
    low, high = json.loads((tmp_path / "replay.json").read_text())["thresholds"]
    assert (low["hits"], low["wrong_hits"], high["hits"]) == (2, 1, 0)
    assert "parcel" in low["mistakes"][0]["asked"]["text"]
    assert "33.3%" in printed
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")
