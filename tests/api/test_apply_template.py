"""Seeing what a model reads: /apply-template, and --log-text."""

import json

import pytest

from tests.support.fake_upstream import chunk
from tests.support.server import CHAT, user
from tests.support.waiting import eventually

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("processes", [1, 2])
def test_the_prompt_has_its_history_and_the_counts_of_the_real_request(processes, serve_scripted):
    server = serve_scripted(
        "--max-prompt-tokens", 80, "--system-prompt", "Rules", "--processes", processes
    )
    for word in ("first", "second", "third"):
        server.chat(word * 2, conversation="c")
    body = {"messages": user("last"), "conversation": "c"}
    items = server.http.get("/v1/conversations/c/items").json()
    shown = server.http.post("/apply-template", json=body).json()
    assert server.http.get("/v1/conversations/c/items").json() == items
    assert [word in shown["prompt"] for word in ("Rules", "first", "last")] == [True, False, True]
    real = server.http.post(CHAT, json=body)
    assert shown["prompt_tokens"] == real.json()["usage"]["prompt_tokens"]
    assert shown["dropped_turns"] == int(real.headers["x-dropped-turns"]) > 0


def test_an_upstreams_body_is_the_one_sent_and_the_log_has_it_whole(front, fake):
    upstream = fake()
    server = front(
        upstream.url,
        each={"query": {"key": "sk-upstream"}},
        system_prompt="Rules",
        flags=["--log-text"],
    )
    body = {"messages": user("long " * 5000), "tools": TOOLS, "route": "elsewhere"}
    shown = server.http.post("/apply-template", json=body)
    assert not upstream.requests
    assert "sk-upstream" not in shown.text
    call = {"index": 0, "id": "c1", "function": {"name": "look", "arguments": '{"at": 1}'}}
    calling = {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}
    upstream.cues.append((200, {}, [chunk("word " * 1000), calling, chunk("", "tool_calls")]))
    server.http.post(CHAT, json=body)
    assert shown.json()["body"] == upstream.bodies[0]
    assert shown.json()["dropped_fields"] == ["route"]

    eventually(lambda: '"choices"' in server.log)
    (line,) = (json.loads(each) for each in server.log.splitlines() if '"choices"' in each)
    assert json.loads(line["request"]) == body
    assert line["reply"] == "word " * 1000
    assert line["choices"][0]["tool_calls"][0]["function"]["name"] == "look"
