"""Clients that leave, stall, crowd in or misbehave, beside clients that do not."""

import asyncio
import json
import socket

import pytest

from tests.support.server import CHAT, COMPLETIONS, UNCACHED, events, user
from tests.support.waiting import eventually

LONG = {"messages": user("x"), "min_tokens": 1000}


def send_raw(server, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    content = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def streamed_text(response):
    chunks, done = events(response)
    assert done
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_within_two_steps_of_a_disconnect(serve_scripted, stream):
    server = serve_scripted("--max-batch", 1, step_seconds=0.05)
    with send_raw(server, LONG | {"stream": stream}):
        eventually(lambda: server.metric("num_requests_running") == 1)
        with send_raw(server, LONG | {"stream": stream, "n": 2}):
            eventually(lambda: server.metric("num_requests_waiting") == 2)
        eventually(lambda: server.metric("num_requests_waiting") == 0)
        assert server.metric("num_requests_running") == 1
        assert server.metric("kv_cache_usage_perc") > 0
    eventually(lambda: server.metric("requests_total", outcome="cancelled") == 2)
    steps = server.workers()[0]["steps"]
    eventually(server.is_idle)
    assert server.workers()[0]["steps"] <= steps + 2
    assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0
    assert "Traceback" not in server.log


def test_a_stop_sequence_frees_the_worker(serve_scripted):
    server = serve_scripted(step_seconds=0.05)
    assert server.chat("a." + "x" * 900, stop=".").json()["usage"]["completion_tokens"] == 2
    eventually(server.is_idle)
    assert server.workers()[0]["steps"] < 900


def test_a_client_that_stops_reading_holds_up_nobody(serve_scripted):
    server = serve_scripted()
    flood = LONG | {"stream": True, "n": 10, "logprobs": True, "top_logprobs": 20}
    with send_raw(server, flood):  # over 10 MB, which no socket buffer holds
        assert streamed_text(server.chat("still here", stream=True)) == "still here"
        eventually(lambda: server.metric("e2e_request_latency_seconds_count") == 2)
        assert server.is_idle()


async def test_twenty_calls_to_a_queue_of_four(serve_scripted):
    server = serve_scripted("--max-batch", 1, "--max-queue", 4)
    (worker,) = server.children()
    texts = [f"call number {n:02}" for n in range(20)]
    async with server.async_http() as http:
        worker.suspend()
        calls = [asyncio.create_task(http.post(CHAT, json={"messages": user(t)})) for t in texts]
        await asyncio.to_thread(eventually, lambda: sum(call.done() for call in calls) >= 15)
        worker.resume()
        responses = await asyncio.gather(*calls)
    assert sum(response.status_code == 200 for response in responses) == 5
    for text, response in zip(texts, responses, strict=True):
        if response.status_code == 200:
            assert response.json()["choices"][0]["message"]["content"] == text
        else:
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert server.chat("could never fit", n=6).status_code == 400


async def test_bad_requests_leave_four_streams_unchanged(serve_scripted):
    server = serve_scripted(step_seconds=0.005)
    texts = [letter * 300 for letter in "abcd"]
    bad = [{"prompt": ""}, {"prompt": [-1]}, {"prompt": "a", "logit_bias": {"60000": 1}}]
    bad += [{"prompt": "word " * 200_000}, {"prompt": "a", "top_k": 60_000, "temperature": 1}]
    async with server.async_http() as http:
        streams = asyncio.gather(
            *(http.post(CHAT, json={"messages": user(text), "stream": True}) for text in texts)
        )
        await asyncio.to_thread(eventually, lambda: server.workers()[0]["running"] == 4)
        statuses = [(await http.post(COMPLETIONS, json=body)).status_code for body in bad]
        assert statuses == [400, 400, 400, 400, 200]
        assert [streamed_text(response) for response in await streams] == texts


async def test_24_staggered_calls_each_get_only_their_own_token(serve_scripted):
    server = serve_scripted("--max-batch", 6, step_seconds=0.002)

    async def call(http, n):
        await asyncio.sleep(n * 0.005)
        body = {"messages": user("hi"), "logit_bias": {str(5 + n): 100}, "max_tokens": 30 + n}
        if n % 4:
            return streamed_text(await http.post(CHAT, json=body | {"stream": True}))
        async with http.stream("POST", CHAT, json=body | {"stream": True}, headers=UNCACHED):
            return None

    async with server.async_http() as http:
        texts = await asyncio.gather(*(call(http, n) for n in range(24)))
    assert texts == [chr(ord("!") + n) * (30 + n) if n % 4 else None for n in range(24)]
    eventually(server.is_idle)
