"""What is reported of a prompt: where its time went, and how much of it was cached."""

import json

import httpx
import pytest

from tests.support import scripted
from tests.support.server import CHAT, UNCACHED, cached_tokens, text, user
from tests.support.waiting import eventually

TOOLS = [{"type": "function", "function": {"name": "get"}}]
CALL = '<tool_call>[{"name": "get", "arguments": {}}]</tool_call>'


def test_a_prompt_that_its_client_gives_up_on_is_prefill_and_one_behind_it_queue(serve_scripted):
    server = serve_scripted(step_seconds=3600)
    for name, fields, stage in (
        ("first", {}, "prefill_ms"),
        ("behind", {}, "queue_ms"),
        ("triaged", {"tools": TOOLS}, "queue_ms"),
    ):
        body = {"messages": user(name), **fields}
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(CHAT, json=body, headers={"X-Request-Id": name}, timeout=1)
        mark = f'"request_id":"{name}","method"'
        lines = eventually(lambda mark=mark: [x for x in server.log.splitlines() if mark in x])
        logged = json.loads(lines[0])
        assert stage in logged
        assert bool(logged.get("prefill_ms")) == (name == "first")


def test_a_step_that_moves_may_outlast_the_step_timeout(serve, tmp_path):
    config = scripted.write_model(tmp_path, step_seconds=0.1) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"layers": 40}))
    server = serve("--model", tmp_path, "--step-timeout", 2, scripted=True)
    assert text(server.chat("a", max_tokens=1)) == "a"
    assert server.metric("worker_restarts_total") == 0


def test_what_triage_computes_does_not_count_as_cached(serve_scripted):
    server = serve_scripted()
    system = {"role": "system", "content": "Long enough to fill some blocks of the KV cache."}

    def ask(script, **fields):
        reply = server.chat("", UNCACHED, messages=[system, *user(script)], tools=TOOLS, **fields)
        return cached_tokens(reply), reply.json()["usage"]["prompt_tokens"], reply.json()

    cached, total, reply = ask(CALL)
    assert (cached, reply["choices"][0]["finish_reason"]) == (0, "tool_calls")
    assert total - 16 <= ask(CALL)[0] < total

    system["content"] = "Another one, which shares next to nothing with the one before."
    cached, total, reply = ask("Hello.")
    assert reply["choices"][0]["message"]["content"] == "Hello."
    assert cached <= 2  # the control token that starts each of its two prompts
    assert total - 32 <= ask("Hello.")[0] < total
