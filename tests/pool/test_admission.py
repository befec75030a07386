"""Routing, shedding and fallbacks."""

import asyncio
import contextlib
import json
import os
import signal

from tests.support import scripted
from tests.support.server import CHAT, bearer, user
from tests.support.waiting import eventually


def hold(stack, server, messages, headers=None, **fields):
    """A stream that stays open."""
    body = {"messages": messages, "min_tokens": 200, "stream": True} | fields
    return stack.enter_context(server.http.stream("POST", CHAT, json=body, headers=headers))


def test_one_system_prompt_does_not_pile_everyone_on_one_worker(serve_scripted):
    server = serve_scripted("--workers", 2, step_seconds=0.05)
    system = [{"role": "system", "content": "Be brief. " * 60}]
    server.chat("", messages=system + user("warm"))
    with contextlib.ExitStack() as stack:
        for n in range(12):
            hold(stack, server, system + user(str(n)))
            eventually(lambda n=n: server.metric("time_to_first_token_seconds_count") == n + 2)
        eventually(lambda: sum(worker["running"] for worker in server.workers()) == 12)
        assert min(worker["running"] for worker in server.workers()) >= 3


def test_a_short_prompt_avoids_the_worker_with_a_long_one_to_read(serve_scripted):
    server = serve_scripted("--workers", 2, "--step-tokens", 8, step_seconds=0.05)
    with contextlib.ExitStack() as stack:
        for message in ("x" * 800, "a", "b", "c"):
            hold(stack, server, user(message))
        eventually(lambda: sorted(worker["running"] for worker in server.workers()) == [1, 3])


def test_a_tenant_that_fills_the_queue_does_not_shut_another_out(serve_scripted):
    keys = ("--api-key", "a:a", "--api-key", "b:b")
    server = serve_scripted(*keys, "--max-batch", 1, "--max-queue", 3, step_seconds=0.05)
    with contextlib.ExitStack() as stack:
        streams = [
            hold(stack, server, user(str(n)), bearer(key)) for n, key in enumerate("aaaaabbb")
        ]
    assert [each.status_code for each in streams] == [200] * 4 + [429, 200, 200, 429]


async def test_priority_orders_the_queue(serve_scripted):
    server, order = serve_scripted("--max-batch", 1, step_seconds=0.02), []

    async def ask(http, priority):
        await http.post(CHAT, json={"messages": user(f"rank {priority}"), "priority": priority})
        order.append(priority)

    async with server.async_http() as http:
        with contextlib.ExitStack() as stack:
            hold(stack, server, user("first"), min_tokens=900)
            eventually(lambda: server.workers()[0]["running"])
            calls = [asyncio.create_task(ask(http, priority)) for priority in (3, 0, -2, 1)]
            await asyncio.to_thread(eventually, lambda: server.workers()[0]["waiting"] == 4)
        await asyncio.gather(*calls)
    assert order == [-2, 0, 1, 3]


def test_what_would_miss_the_latency_target_is_shed_unless_the_worker_is_idle(serve_scripted):
    server = serve_scripted("--latency-target-ms", 200, "--step-tokens", 32, step_seconds=0.2)
    assert server.chat("w" * 70, max_tokens=1).status_code == 200
    with contextlib.ExitStack() as stack:
        assert hold(stack, server, user("x" * 500)).status_code == 200
        shed = server.chat("y")
    assert (shed.status_code, shed.json()["error"]["code"]) == (429, "latency_target")
    assert shed.headers["retry-after"] == "1"


def test_a_fallback_answers_under_its_own_name_when_the_model_is_slow_or_down(serve, tmp_path):
    for name, seconds in (("large", 0.05), ("small", 0)):
        (tmp_path / name).mkdir()
        scripted.write_model(tmp_path / name, seconds)
    models = [{"model": "large", "fallback": "small", "latency_target_ms": 10}, "small"]
    (tmp_path / "c.yaml").write_text(json.dumps({"models": models}))
    server = serve("--config", tmp_path / "c.yaml", scripted=True)

    def answered(message, **fields):
        reply = server.chat(message, model="large", **fields)
        return reply.json().get("model"), reply.headers.get("x-cache")

    assert answered("first", conversation="c") == ("large", "MISS")
    with contextlib.ExitStack() as stack:
        hold(stack, server, user("busy"), model="large")
        eventually(lambda: not server.is_idle())
        assert [answered("hi"), answered("hi")] == [("small", "MISS"), ("small", "HIT")]
        assert answered("second", conversation="c") == ("small", "MISS")
        assert answered("ids", logit_bias={"9": 1}) == (None, None)
    eventually(server.is_idle)
    assert answered("hi") == ("large", "MISS")

    (tmp_path / "large/config.json").write_text("{")
    os.kill(server.workers()[0]["pid"], signal.SIGKILL)
    eventually(lambda: "will be replaced" in server.log)
    assert answered("down") == ("small", "MISS")
    assert server.http.get("/ready").status_code == 200
    assert server.metric("fallbacks_total", model="large") == 4
