import json

import openai
import pytest

from tests.support import scripted
from tests.support.server import CHAT, UNCACHED, events, text, user
from tests.support.waiting import eventually

TALE = "Dr. Lee paid 3.14. It rained! " + "Again and again it rained. " * 15


def ending(response):
    (choice,) = response.json()["choices"]
    return choice["finish_reason"], choice["stop_reason"]


@pytest.mark.parametrize(
    ("rules", "reason", "kept"),
    [
        ({"sentences": 2}, "sentences", "Dr. Lee paid 3.14. It rained!"),
        ({"regex": r"\d\.\d"}, "regex", "Dr. Lee paid 3.1"),
        ({"repetition": True}, "repetition", TALE[:191]),
        (
            {"sentences": 1, "regex": "rained", "repetition": True},
            "sentences",
            "Dr. Lee paid 3.14.",
        ),
    ],
)
def test_each_rule_on_every_api(scripted_server, rules, reason, kept):
    whole = scripted_server.chat(TALE, UNCACHED, early_stop=rules)
    assert (text(whole), ending(whole)) == (kept, ("stop", reason))
    chunks, _ = events(scripted_server.chat(TALE, UNCACHED, early_stop=rules, stream=True))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == kept
    plain = scripted_server.complete(scripted.prompt(TALE), early_stop=rules, max_tokens=500)
    assert (plain.json()["choices"][0]["text"], ending(plain)) == (kept, ("stop", reason))
    response = scripted_server.sdk.responses.create(
        model="", input=TALE, extra_body={"early_stop": rules}
    )
    assert (response.output_text, response.status, response.stop_reason) == (
        kept,
        "completed",
        reason,
    )


def test_a_pattern_that_is_slow_to_search_fails_its_own_request(scripted_server):
    slow = r"(?:\b?[ -~]?){1000}(?:[ -~]?){1000}(?:[ -~]?){1000}[a-m][ -~]{30}[QZ]{3}"
    response = scripted_server.chat(TALE, n=16, early_stop={"regex": slow})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "early_stop.regex")


def test_a_stop_frees_the_workers_slot(serve_scripted):
    server = serve_scripted(step_seconds=0.05)
    reply = server.chat(TALE, early_stop={"sentences": 1}).json()
    eventually(server.is_idle)
    assert server.workers()[0]["computed_tokens"] < reply["usage"]["prompt_tokens"] + len(TALE)


def test_a_models_defaults_apply_until_a_request_replaces_them(replica):
    server = replica("--early-stop", json.dumps({"sentences": 1, "regex": "rained"}))
    cases = [None, {"sentences": None}, {"sentences": 3}, {"sentences": False}, False]
    reasons = [ending(server.chat(TALE, early_stop=rules))[1] for rules in cases]
    assert reasons == ["sentences", "sentences", "regex", "regex", "end_token"]
    assert ending(server.chat(TALE, min_tokens=50, early_stop={"regex": False}))[1] == "sentences"
    value = '{"a": "One. Two rained"}'
    assert text(server.chat(value, response_format={"type": "json_object"})) == value


def test_a_deadline_beats_min_tokens_and_its_reply_is_not_cached(serve_scripted, redis_server):
    server = serve_scripted("--redis-url", redis_server.url, step_seconds=0.02)
    script = "Go on. " * 70  # 10 s of it
    for _ in range(2):
        cut = server.chat(script, min_tokens=400, early_stop={"deadline_ms": 4000})
        assert (cut.headers["x-cache"], ending(cut)) == ("MISS", ("length", "deadline"))
        assert script.startswith(text(cut))
        assert text(cut).endswith(".")
    eventually(server.is_idle)
    brief = [server.chat("Hi.", early_stop={"deadline_ms": 60_000}) for _ in range(2)]
    assert [(each.headers["x-cache"], text(each)) for each in brief] == [
        ("MISS", "Hi."),
        ("HIT", "Hi."),
    ]


def test_what_cannot_start_in_time_is_refused_before_the_time_is_up(serve_scripted):
    server = serve_scripted("--max-batch", 1, "--step-tokens", 32, step_seconds=0.2)

    def refusal(content):
        create = server.sdk.with_options(max_retries=2).chat.completions.create
        rules = {"early_stop": {"deadline_ms": 3000}}
        with pytest.raises(openai.InternalServerError) as raised:
            create(model="", messages=user(content), stream=True, extra_body=rules)
        assert raised.value.response.headers["x-should-retry"] == "false"
        return raised.value.message

    assert "would wait" in refusal("x" * 1000)
    body = {"messages": user("a"), "min_tokens": 500, "stream": True}
    with server.http.stream("POST", CHAT, json=body):
        assert "would wait" in refusal("behind a long reply")
    assert server.metric("request_errors_total", status="503") == 2


def test_a_deadline_that_passes_before_the_first_token_is_refused(serve_scripted):
    late = serve_scripted(step_seconds=1).chat("a", stream=True, early_stop={"deadline_ms": 50})
    assert (late.status_code, late.json()["error"]["code"]) == (503, "deadline_unreachable")


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"regex": "(a"}, "missing )"),
        ({"regex": r"(a)\1"}, "invalid escape"),
        ({"regex": "a*"}, "matches empty text"),
        ({"regex": r"\pL{100}"}, "too large"),
        ({"regex": "a" * 1025}, "1024"),
        ({"sentences": 0}, "greater than"),
        ({"sentences": True}, "integer"),
        ({"deadline_ms": -1}, "greater than"),
        ({"sentence": 1}, "not permitted"),
    ],
)
def test_refusals(scripted_server, rules, words):
    response = scripted_server.chat("a", early_stop=rules)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, f"early_stop.{next(iter(rules))}")
    assert words in error["message"]
