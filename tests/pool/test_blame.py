"""A request's fault goes back to its sender, and an upstream's own puts it out of use."""

import json

from tests.support.fake_upstream import chunk, event
from tests.support.server import text
from tests.support.waiting import eventually


def error(message, **fields):
    return {"error": {"message": message, **fields}}


POISONS = {
    "template": (
        (500, {}, error("Roles must alternate", type="server_error")),
        500,
        "server_error",
    ),
    "moderation": ((403, {}, error("Flagged", code="flagged")), 403, "flagged"),
    "in stream": (
        (200, {}, [chunk("", role="assistant"), error("Bad", code=400, type="B")]),
        400,
        "B",
    ),
    "too large": ((429, {"Retry-After": "60"}, error("Request too large", code="t")), 429, "t"),
}


def test_a_requests_own_faults_never_take_the_upstream_from_others(front, fake):
    upstream = fake()
    server = front(upstream.url)
    for name, (cue, status, code) in POISONS.items():
        upstream.rule = lambda body, name=name, cue=cue: cue if name in json.dumps(body) else None
        for _ in range(4):
            reply = server.chat(name, stream=True)
            assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
        assert reply.json()["error"]["message"] in json.dumps(cue)
        assert text(server.chat("hi")) == "fake"

    upstream.rule = lambda _: (200, {}, iter([event(chunk("a", "stop")), b"data: [DONE]\n\n"]))
    for _ in range(4):
        assert server.chat("hi", n=2).json()["error"]["param"] == "n"
    assert server.metric("upstream_up") == 1
    assert "Roles must" not in server.log


def test_an_upstream_that_fails_a_plain_request_too_is_out_until_it_passes_one(front, fake):
    upstream = fake()
    server = front(upstream.url)
    upstream.rule = lambda _: (500, {}, error("The engine is dead"))
    assert server.chat("hi").json()["error"]["code"] == "no_upstream"
    assert server.http.get("/ready").status_code == 503
    upstream.rule = lambda _: None
    eventually(lambda: server.http.get("/ready").is_success)
    assert upstream.bodies[-1]["max_tokens"] == 1


def test_a_key_that_may_chat_but_not_list_models_works(front, fake):
    upstreams = [fake() for _ in range(3)]
    for upstream, status in zip(upstreams, (401, 403, 404), strict=True):
        upstream.models_status = status
    server = front(*(each.url for each in upstreams))
    assert (server.metric("upstream_up"), text(server.chat("hi"))) == (3, "fake")


def test_an_upstream_whose_quota_is_spent_is_out_of_use_and_not_busy(front, fake):
    spent = fake()
    said = error("You exceeded your quota", type="insufficient_quota", code="insufficient_quota")
    spent.rule = lambda _: (429, {"x-should-retry": "false"}, said)
    pair = {"model": "pair", "upstreams": [spent.url, {"url": fake("far").url, "weight": 0}]}
    server = front(spent.url, more=[pair])
    for _ in range(4):
        reply = server.chat("hi", model="remote")
        assert (reply.status_code, "insufficient_quota" in reply.text) == (503, True)
        assert text(server.chat("hi", model="pair")) == "far"
    eventually(lambda: server.metric("upstream_up") == 1)


def test_an_error_as_the_first_event_fails_over(front, fake):
    near = fake("near")
    server = front(near.url, spare=fake("far").url)
    near.cues = [(200, {}, [chunk("", role="assistant") | {"leak": 1}, error("Overloaded")])]
    reply = server.chat("hi")
    assert (text(reply), "leak" in reply.json()) == ("far", False)
    assert server.logged(reply)["failover_cause"] == "an error event of status 500"
