"""An upstream that is silent loses its requests, and one whose clients are impatient does not."""

import asyncio
import itertools
import threading
import time

from tests.support.fake_upstream import chunk, event
from tests.support.server import CHAT, events, text, user
from tests.support.waiting import eventually

EMPTY = (
    b": comment\n\n",
    event({"choices": []}),
    event(chunk("", role="assistant")),
    event(chunk(tool_calls=[], audio={}, channel="analysis")),
    event({"choices": [], "usage": {"prompt_tokens": 1}}),
)


def hanging(*first):
    """It sends what is no output, until it is closed."""
    yield from first
    for each in itertools.cycle(EMPTY):
        yield each
        time.sleep(0.05)


def leave(server, message, model="remote"):
    """A client that gives up once its stream has its headers, which takes a second."""
    body = {"model": model, "messages": user(message), "stream": True}
    with server.http.stream("POST", CHAT, json=body):
        pass


async def test_requests_that_wait_on_a_silent_upstream_get_the_others_reply(front, fake):
    silent = fake()
    silent.rule = lambda _: (200, {}, hanging())
    server = front(silent.url, spare=fake("good").url)
    async with server.async_http() as http:
        calls = (http.post(CHAT, json={"messages": user(f"{n}")}, timeout=60) for n in range(5))
        assert list(map(text, await asyncio.gather(*calls))) == ["good"] * 5
    asked = len(silent.requests)
    assert [text(server.chat(f"{n}")) for n in range(3)] == ["good"] * 3
    assert len(silent.requests) == asked > 1


def test_an_abandoned_wait_brings_a_check_which_only_a_silent_upstream_fails(front, fake):
    upstream = fake()
    upstream.rule = lambda body: None if body.get("max_tokens") == 1 else (200, {}, hanging())
    dead = fake()
    dead.rule = lambda _: (200, {}, hanging())
    more = [{"model": "dead", "upstreams": [dead.url], "step_timeout": 3}]
    server = front(upstream.url, more=more, step_timeout=3)
    leave(server, "hi", "dead")
    for number in range(4):
        leave(server, f"{number}")
    eventually(lambda: server.metric("upstream_up", model="dead") == 0)
    assert any(body.get("max_tokens") == 1 for body in upstream.bodies)
    assert f"{upstream.url} is out of use" not in server.log
    assert server.metric("upstream_requests_total", outcome="abandoned") == 5


def test_a_check_that_waits_behind_other_requests_is_not_held_against_the_upstream(front, fake):
    is_check_over = threading.Event()

    def flowing():
        while not is_check_over.wait(0.1):
            yield event(chunk("a"))
        yield event(chunk("", "stop"))

    def queued():
        try:
            yield from hanging()
        finally:
            is_check_over.set()

    upstream = fake()
    upstream.cues = [(200, {}, hanging()), (200, {}, queued()), (200, {}, flowing())]
    server = front(upstream.url, step_timeout=3)
    leave(server, "hi")
    eventually(lambda: len(upstream.requests) == 2)
    assert text(server.chat("long"))
    assert (text(server.chat("more")), "out of use" in server.log) == ("fake", False)


def test_empty_chunks_and_comments_keep_no_stream_alive(front, fake):
    upstream = fake()
    server = front(upstream.url, step_timeout=2)
    upstream.cues = [(200, {}, hanging()), (200, {}, hanging(event(chunk("a"))))]
    assert server.chat("hi").json()["error"]["code"] == "no_upstream"
    assert "TimeoutError" in events(server.chat("hi", stream=True))[0][-1]["error"]["message"]
