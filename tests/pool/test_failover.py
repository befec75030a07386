"""Streams that outlive their worker."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.real_model import real_model
from tests.support.server import CHAT, UNCACHED, events, text, user
from tests.support.waiting import eventually

SCRIPT = "".join(f"{n} " for n in range(60))


def interrupted(server, body, *signals):
    """The chunks of a stream whose worker gets each signal in turn, a few tokens apart."""
    with server.http.stream("POST", CHAT, json=body | {"stream": True}, headers=UNCACHED) as stream:
        lines, signalled = filter(None, stream.iter_lines()), set()
        read = [next(lines) for _ in range(3)]
        for each in signals:

            def running():
                return [w for w in server.workers() if w["running"] and w["pid"] not in signalled]

            (worker,) = eventually(running)
            os.kill(worker["pid"], each)
            signalled.add(worker["pid"])
        *chunks, done = [*read, *lines]
    assert done == "data: [DONE]", done
    return [json.loads(chunk[6:])["choices"][0] for chunk in chunks]


def content(choices):
    return "".join(choice["delta"].get("content", "") for choice in choices)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stream_goes_on_through_a_kill_and_then_a_freeze(serve_scripted, workers):
    server = serve_scripted("--workers", workers, step_seconds=0.02)
    body = {"messages": user(SCRIPT)}
    assert content(interrupted(server, body, signal.SIGKILL, signal.SIGSTOP)) == SCRIPT
    eventually(lambda: [w["state"] for w in server.workers()] == ["ready"] * workers)
    assert server.metric("worker_restarts_total") == server.metric("sequences_moved_total") == 2
    eventually(lambda: "has not answered" in server.log)


def test_a_real_model_goes_on_exactly_as_it_would_have(serve):
    server = serve("--model", real_model(), "--workers", 2)
    schema = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 30}
    sampled = {"seed": 1, "temperature": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    for fields in (
        sampled | {"min_tokens": 90},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ):
        body = {"messages": user("Name some animals."), "max_tokens": 90, "logprobs": True} | fields
        (whole,) = server.http.post(CHAT, json=body).json()["choices"]
        moved = interrupted(server, body, signal.SIGKILL)
        assert content(moved) == whole["message"]["content"]
        logprobs = [entry for choice in moved for entry in choice["logprobs"]["content"]]
        assert logprobs == whole["logprobs"]["content"]
    assert server.metric("sequences_moved_total") == 2


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_poisonous_request_fails_alone(serve_scripted, workers):
    server = serve_scripted("--workers", workers, step_seconds=0.01)
    async with server.async_http() as http:
        scripts = ["so far <crash>", *(f"{n}: {SCRIPT}" for n in range(5))]
        poison, *others = await asyncio.gather(
            *(http.post(CHAT, json={"messages": user(script)}) for script in scripts)
        )
    assert list(map(text, others)) == scripts[1:]
    assert (poison.json()["error"]["code"], poison.headers["x-should-retry"]) == (
        "worker_died",
        "false",
    )
    assert server.metric("worker_restarts_total") == 3
    assert text(server.chat("still here")) == "still here"


async def test_a_bystander_that_is_slow_to_restart_is_not_blamed(serve_scripted):
    server = serve_scripted("--step-tokens", 16, step_seconds=0.03)
    async with server.async_http() as http:
        body = {"messages": user("x" * 900), "max_tokens": 5}
        calls = [asyncio.create_task(http.post(CHAT, json=body))]
        for n in range(2):  # each poison arrives while the bystander's prompt is being read
            await asyncio.to_thread(
                eventually,
                lambda n=n: server.log.count('is ready"') >= n and server.workers()[0]["running"],
            )
            calls.append(
                asyncio.create_task(http.post(CHAT, json={"messages": user(f"<crash>{n}")}))
            )
        assert text(await calls[0]) == "xxxxx"
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)


def test_an_idle_worker_that_freezes_is_found_and_restarts_back_off(serve_scripted):
    server = serve_scripted("--step-timeout", 2)
    for count, each in enumerate((signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL), 1):
        os.kill(server.workers()[0]["pid"], each)
        eventually(lambda count=count: server.log.count("will be replaced") == count)
        if count == 3:
            assert server.http.get("/ready").status_code == 503
        assert server.chat(str(count), max_tokens=1).status_code == 200  # it waits
    assert server.logs("replaced in 1 s")


def test_a_stream_fails_once_its_worker_cannot_be_replaced(serve_scripted):
    server = serve_scripted(step_seconds=0.05)
    (worker,) = server.workers()
    with server.http.stream(
        "POST", CHAT, json={"messages": user(SCRIPT), "stream": True}
    ) as stream:
        Path(worker["model"], "config.json").write_text("{")
        os.kill(worker["pid"], signal.SIGKILL)
        stream.read()
    chunks, done = events(stream)
    assert (done, chunks[-1]["error"]["code"]) == (False, "no_worker")
