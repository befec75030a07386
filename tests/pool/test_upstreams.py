import asyncio
import itertools
import json
import signal
import time

import pytest

from benchmarks.programs import free_port
from tests.support import scripted
from tests.support.fake_upstream import KEY, chunk
from tests.support.server import CHAT, COMPLETIONS, UNCACHED, bearer, events, text, user
from tests.support.waiting import eventually

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}]
CALL = '<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>'


@pytest.fixture
def pair(front, serve_scripted):
    """A Briskgate in front of another."""

    def start(step_seconds=0.0, **own):
        back = serve_scripted("--api-key", KEY, step_seconds=step_seconds)
        back.http.headers.update(bearer(KEY))
        return front(back.url, model=back.workers()[0]["model"], name="remote", **own), back

    return start


def test_replies_through_a_gateway_equal_the_upstreams_own(pair):
    server, back = pair()
    assert server.children() == server.workers() == []
    prompts = [scripted.prompt("red green"), scripted.prompt("blue")]
    for path, body in [
        (CHAT, {"messages": user("ok 🦉\u2028"), "n": 2, "logprobs": True, "top_logprobs": 2}),
        (CHAT, {"messages": user("red green blue"), "stop": "een", "seed": 1, "temperature": 0.5}),
        (CHAT, {"messages": user("abcdef"), "max_tokens": 3}),
        (CHAT, {"messages": user('{"a": 1} b'), "response_format": {"type": "json_object"}}),
        (CHAT, {"messages": user(CALL), "tools": TOOLS}),
        (COMPLETIONS, {"prompt": prompts, "logprobs": 1}),
        (COMPLETIONS, {"prompt": prompts[0], "echo": True}),
    ]:
        replies = [
            each.http.post(path, json=body, headers=UNCACHED).json() for each in (server, back)
        ]
        for reply in replies:
            del reply["usage"]["prompt_tokens_details"]
            for choice in reply["choices"]:
                for call in choice.get("message", {}).get("tool_calls", []):
                    del call["id"]
        relayed, direct = ((reply["choices"], reply["usage"]) for reply in replies)
        assert (relayed, replies[0]["model"]) == (direct, "remote")
    refused = server.chat("x" * 1100, stream=True)
    assert (refused.status_code, refused.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )


def test_turns_that_another_briskgate_drops_are_reported_or_refused(pair):
    server, back = pair()
    messages = [*user("x" * 300), {"role": "assistant", "content": "y"}] * 5 + user("hi")
    relayed, direct = (each.chat("", UNCACHED, messages=messages) for each in (server, back))
    assert relayed.headers["x-dropped-turns"] == direct.headers["x-dropped-turns"] != "0"
    refused = server.chat("", messages=messages, truncation="disabled")
    assert refused.json()["error"]["code"] == "context_length_exceeded"


def test_the_cache_conversations_and_metrics_apply(pair):
    server, back = pair(max_prompt_tokens=60, system_prompt="S")
    results = [server.chat("hi", temperature=t).headers["x-cache"] for t in (0, 0, None)]
    assert (results, back.metric("response_cache_requests_total")) == (["MISS", "HIT", "BYPASS"], 2)
    for message in ("x" * 100, "two"):
        server.chat(message, conversation="c")
    recital = server.http.post(
        "/v1/responses", json={"input": "<recite>", "conversation": "c", "truncation": "auto"}
    )
    assert recital.json()["output"][0]["content"][0]["text"] == "S|two|two|"
    assert recital.headers["x-dropped-turns"] == "1"
    assert server.metric("time_to_first_token_seconds_count", model="remote") == 6
    assert server.metric("upstream_requests_total", outcome="ok") == 5


def test_a_stop_a_deadline_or_a_client_that_leaves_closes_the_upstreams_stream(pair):
    (server, back), long = pair(step_seconds=0.02), "Go on. " * 60
    assert text(server.chat(long, early_stop={"sentences": 1})) == "Go on."
    (choice,) = server.chat(long, early_stop={"deadline_ms": 4000}).json()["choices"]
    assert (choice["stop_reason"], choice["message"]["content"][-1]) == ("deadline", ".")
    with server.http.stream("POST", CHAT, json={"messages": user(long), "stream": True}):
        pass
    eventually(lambda: back.metric("requests_total", outcome="cancelled") == 3)
    assert server.http.get("/status").json()["upstreams"][0]["streams"] == 0


async def test_more_streams_at_once_than_a_client_library_allows_by_default(pair):
    server, back = pair(step_seconds=0.05)
    clients = [server.async_http() for _ in range(3)]
    calls = (clients[n % 3].post(CHAT, json={"messages": user(f"{n:03}" * 20)}) for n in range(150))
    replies = asyncio.gather(*calls)
    await asyncio.to_thread(eventually, lambda: server.metric("num_requests_running") > 100)
    assert list(map(text, await replies)) == [f"{n:03}" * 20 for n in range(150)]
    await asyncio.gather(*(client.aclose() for client in clients))
    assert back.metric("response_cache_requests_total") == 150


def test_the_nearest_wins_until_it_fails_and_again_when_it_is_back(front, fake):
    far, near = fake("far", 1.0), fake("near")
    server = front(far.url, f"http://127.0.0.1:{free_port()}", near.url)
    assert [text(server.chat("hi")) for _ in range(4)] == ["near"] * 4
    near.rule = lambda _: (502, {}, {})
    assert [text(server.chat("hi")) for _ in range(4)] == ["far"] * 4
    assert (
        len(near.requests) == 4 + 3 + 1
    )  # the last was a health check, and then it was out of use
    assert server.logs(f"fails over from {near.url} to {far.url}: status 502")
    near.rule = lambda _: None
    assert server.metric("upstream_up") == 1
    eventually(lambda: text(server.chat("hi")) == "near")


def test_an_upstream_that_falls_silent_is_given_up_but_a_slow_stream_is_not(pair):
    server, back = pair(step_seconds=0.1, step_timeout=2)
    assert text(server.chat("x" * 35)) == "x" * 35
    with server.http.stream(
        "POST", CHAT, json={"messages": user("y" * 99), "stream": True}
    ) as stream:
        back.process.send_signal(signal.SIGSTOP)
        stream.read()
    back.process.send_signal(signal.SIGCONT)
    assert "TimeoutError" in events(stream)[0][-1]["error"]["message"]


def test_retry_after_is_honoured(front, fake):
    server = front((upstream := fake()).url)
    upstream.cues = [(429, {"Retry-After": "1"}, {})]
    assert text(server.chat("hi")) == "fake"
    assert upstream.requests[1][0] - upstream.requests[0][0] >= 1
    upstream.cues = [(429, {"Retry-After": "100"}, {})]
    for refused in (server.chat("hi"), server.chat("hi")):
        assert (refused.status_code, int(refused.headers["retry-after"]) > 60) == (429, True)
    assert len(upstream.requests) == 3


@pytest.mark.parametrize(
    "rest",
    [
        [],
        [{"error": {"message": f"bad {KEY}"}}],
        [{"choices": [{"index": 3}]}],
        ["text"],
        [chunk(None, "abort")],
    ],
)
def test_a_stream_that_has_begun_is_never_retried_nor_taken_for_whole(front, fake, rest):
    one, other = fake(), fake("other")
    server, one.cues = front(one.url, spare=other.url), [(200, {}, [chunk("a"), *rest])]
    response = server.chat("hi", stream=True, temperature=0)
    chunks, done = events(response)
    assert (done, chunks[-1]["error"]["code"], other.requests) == (False, "upstream_failed", [])
    assert KEY not in response.text
    assert server.chat("hi", temperature=0).headers["x-cache"] == "MISS"


def test_one_that_answers_200_and_then_fails_is_put_out_of_use(front, fake):
    bad, good = fake(), fake("good")
    server, bad.cues = (
        front(bad.url, spare=good.url),
        [(200, {}, "<html>"), *[(200, {}, [chunk("a")])] * 9],
    )
    bad.cues[3] = (200, {}, "<html>")  # for the health check
    assert [server.chat("hi").status_code for _ in range(3)] == [200, 500, 500]
    eventually(lambda: server.metric("upstream_up") == 1)
    assert text(server.chat("hi")) == "good"


def test_a_request_that_an_upstream_cannot_serve_is_not_held_against_it(front, fake):
    server = front((upstream := fake()).url)
    upstream.rule = lambda body: (404, {}, {}) if "prompt" in body else None
    for _ in range(4):
        assert "status 404" in server.complete("hi").json()["error"]["message"]
    upstream.cues = [(500, {"x-should-retry": "false"}, {})]
    assert server.chat("poison").headers["x-should-retry"] == "false"
    assert text(server.chat("hi")) == "fake"


def test_other_servers_dialects(front, fake):
    server = front((upstream := fake()).url)
    calls = [
        chunk(tool_calls=[{"id": n, "function": {"name": n, "arguments": "{}"}}]) for n in "fg"
    ]
    last = {"choices": [{"delta": None, "finish_reason": "stop"}], "usage": {"prompt_tokens": None}}
    upstream.cues = [(200, {"Set-Cookie": "a=b"}, [*calls, chunk("\n"), last])]
    (choice,) = server.chat("hi").json()["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["f", "g"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    server.chat("again")
    assert "Cookie" not in upstream.requests[1][1]


def test_each_key_stays_on_its_own_side(front, fake):
    server = front((upstream := fake()).url, flags=("--api-key", "sk-client"))
    server.http.headers.update(bearer("sk-client"))
    upstream.cues = [(status, {}, {"error": {"message": f"key {KEY}"}}) for status in (400, 401)]
    replies = [server.chat("hi", user="someone") for _ in range(2)]
    assert [reply.status_code for reply in replies] == [400, 503]
    _, headers, body = upstream.requests[0]
    assert headers["Authorization"] == f"Bearer {KEY}"
    assert body.keys() == {"model", "messages", "stream", "stream_options", "user"}
    assert not any("sk-client" in f"{headers}{body}" for _, headers, body in upstream.requests)
    shown = [*replies, *(server.http.get(path) for path in ("/status", "/metrics"))]
    assert KEY not in server.log + "".join(each.text for each in shown)


def test_a_local_model_stands_in_for_an_upstream_that_is_down(front, fake, scripted_model):
    upstream = fake()
    server = front(
        upstream.url, fallback="local", more=[{"model": str(scripted_model), "name": "local"}]
    )
    assert server.chat("hi", model="remote").json()["model"] == "remote"
    upstream.close()
    for stream in (False, True):
        assert '"model":"local"' in server.chat("hi", model="remote", stream=stream).text
    assert server.logs("remote falls back on local. No upstream")
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert server.chat("", model="remote", messages=image).json()["error"]["code"] == "no_upstream"
    assert server.metric("fallbacks_total") == 2


def test_without_its_upstream_a_gateway_starts_but_is_not_ready(front):
    server = front(f"http://127.0.0.1:{free_port()}")
    assert server.http.get("/ready").status_code == 503
    assert server.chat("hi").json()["error"]["code"] == "no_upstream"


def test_an_endless_reply_is_cut_with_an_error(front, fake):
    upstream = fake()
    server = front(upstream.url)
    event = f"data: {json.dumps(chunk('x' * 2**20))}\n\n".encode()
    upstream.cues.append((200, {}, itertools.repeat(event)))
    response = server.chat("hi", early_stop={"repetition": False})
    assert response.status_code == 500
    assert "its reply is over 64 MB" in response.text
    assert text(server.chat("hi")) == "fake"


def test_a_check_ends_however_slow_or_long_the_list_of_models_is(front, fake):
    dripping = fake("dripping")
    dripping.models = (time.sleep(0.2) or b" " for _ in itertools.count())
    endless = fake("endless")
    endless.models = itertools.repeat(b" " * 2**16)
    server = front(dripping.url, endless.url)
    upstreams = server.http.get("/status").json()["upstreams"]
    assert [each["healthy"] for each in upstreams] == [False, True]
    assert text(server.chat("hi")) == "endless"
