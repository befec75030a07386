import json
import signal

import pytest

from briskgate.api.chat import ChatBody
from briskgate.api.completions import CompletionBody
from tests.support import scripted
from tests.support.server import CHAT, COMPLETIONS, events, user
from tests.support.tokenizers import TEMPLATE, write_byte_level
from tests.support.waiting import eventually

CHANGES = {
    "messages": user("other"),
    "prompt": "other",
    "n": 2,
    "max_tokens": 3,
    "max_completion_tokens": 4,
    "min_tokens": 2,
    "stop": "z",
    "seed": 2,
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 5,
    "min_p": 0.5,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.5,
    "logit_bias": {"9": 1},
    "logprobs": False,
    "top_logprobs": 3,
    "echo": True,
}
NOT_IN_THE_KEY = {"model", "stream", "stream_options", "best_of"}


@pytest.fixture(params=["sqlite", "redis"])
def store_flags(request, tmp_path):
    if request.param == "redis":
        return ["--redis-url", request.getfixturevalue("redis_server").url]
    return ["--data-dir", tmp_path / "shared"]


def result(response):
    assert response.status_code == 200, response.text
    return response.headers["x-cache"]


def without_id_and_time(response):
    return response.json() | {"id": None, "created": None}


def collected(response):
    chunks, _ = events(response)
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        text, logprobs, _ = choices.get(choice["index"], ("", [], None))
        text += choice["delta"].get("content", "")
        logprobs += choice["logprobs"]["content"]
        choices[choice["index"]] = text, logprobs, choice["finish_reason"]
    return choices, chunks[-1]["usage"]


def test_a_hit_equals_its_miss_in_either_form_and_computes_nothing(serve_scripted, store_flags):
    server = serve_scripted(*store_flags)
    fields = {
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "stream_options": {"include_usage": True},
    }
    whole, stream = server.chat("ok 🦉", **fields), server.chat("red", stream=True, **fields)
    steps = server.workers()[0]["steps"]
    hits = {
        (t, s): server.chat(t, stream=s, **fields) for t in ("ok 🦉", "red") for s in (False, True)
    }

    assert [result(r) for r in (whole, stream, *hits.values())] == ["MISS"] * 2 + ["HIT"] * 4
    assert server.workers()[0]["steps"] == steps
    assert without_id_and_time(hits["ok 🦉", False]) == without_id_and_time(whole)
    assert hits["ok 🦉", False].json()["id"] != whole.json()["id"]
    assert collected(hits["red", True]) == collected(stream)
    for as_json, as_stream in ((whole, hits["ok 🦉", True]), (hits["red", False], stream)):
        choices = {
            c["index"]: (c["message"]["content"], c["logprobs"]["content"], c["finish_reason"])
            for c in as_json.json()["choices"]
        }
        assert collected(as_stream) == (choices, as_json.json()["usage"])


@pytest.mark.parametrize(
    ("path", "schema", "base"),
    [
        (CHAT, ChatBody, {"messages": user("each field"), "logprobs": True}),
        (COMPLETIONS, CompletionBody, {"prompt": scripted.prompt("each field")}),
    ],
)
def test_a_change_to_any_field_misses(scripted_server, path, schema, base):
    def post(**change):
        return result(scripted_server.http.post(path, json=base | {"seed": 1} | change))

    assert [post(), post(user="someone")] == ["MISS", "HIT"]
    changes = CHANGES | ({"logprobs": 0} if schema is CompletionBody else {})
    fields = schema.model_fields.keys() - NOT_IN_THE_KEY  # so a new field must be added above
    assert {name: post(**{name: changes[name]}) for name in fields} == dict.fromkeys(fields, "MISS")


def test_only_deterministic_requests_are_cached(scripted_server):
    def twice(**fields):
        return [result(scripted_server.chat("dice", temperature=1, **fields)) for _ in range(2)]

    assert twice() == ["BYPASS", "BYPASS"]
    assert twice(seed=0) == twice(top_k=1) == ["MISS", "HIT"]


def test_cache_control(scripted_server):
    def post(text, directive=""):
        return result(scripted_server.chat(text, {"Cache-Control": directive} if directive else {}))

    assert [post("cc1", "no-store"), post("cc1"), post("cc1", "no-store")] == [
        "MISS",
        "MISS",
        "HIT",
    ]
    assert [post("cc2", "No-Cache"), post("cc2"), post("cc2", "no-cache")] == [
        "BYPASS",
        "HIT",
        "BYPASS",
    ]


def test_a_dropped_stream_is_not_cached(serve_scripted):
    server = serve_scripted(step_seconds=0.02)
    with server.http.stream("POST", CHAT, json={"messages": user("x" * 80), "stream": True}):
        pass
    eventually(lambda: server.metric("requests_total", outcome="cancelled"))
    again = server.chat("x" * 80)
    assert (result(again), again.json()["choices"][0]["message"]["content"]) == ("MISS", "x" * 80)


def test_a_restart_hits_unless_the_model_has_changed(serve, tmp_path, store_flags):
    def first_result():
        with serve("--model", tmp_path, *store_flags, scripted=True) as server:
            return result(server.chat("hello"))

    scripted.write_model(tmp_path)
    assert [first_result(), first_result()] == ["MISS", "HIT"]
    scripted.write_model(tmp_path, step_seconds=0.001)  # its runner's fingerprint
    assert first_result() == "MISS"
    write_byte_level(tmp_path, scripted.WORDS, chat_template=f"!{TEMPLATE}")
    assert first_result() == "MISS"
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    assert first_result() == "MISS"


def test_the_ttl_and_the_size_cap_reach_the_store(serve_scripted):
    brief = serve_scripted("--response-cache-ttl", 0.2)
    brief.chat("hello")
    eventually(lambda: result(brief.chat("hello")) == "MISS")

    small = serve_scripted("--response-cache-mb", 0.001)
    for letter in "abcd":
        small.chat(letter * 400)
    assert result(small.chat("d" * 400)) == "HIT"
    eventually(lambda: result(small.chat("a" * 400, {"Cache-Control": "no-store"})) == "MISS")

    assert result(serve_scripted("--response-cache-mb", 0).chat("hello")) == "BYPASS"


def test_chat_goes_on_while_redis_hangs_or_is_down(serve_scripted, redis_server):
    server = serve_scripted("--redis-url", redis_server.url)
    redis_server.process.send_signal(signal.SIGSTOP)
    assert result(server.chat("hung")) == "MISS"
    redis_server.stop()
    assert result(server.chat("down")) == "MISS"
    assert server.http.get("/status").json()["store"] == {"kind": "redis", "healthy": False}
    assert server.http.get("/ready").status_code == 200
    assert server.metric("store_errors_total", operation="read") == 2
    assert server.log.count("uncached") == 1

    redis_server.start()
    assert [result(server.chat("back")) for _ in range(2)] == ["MISS", "HIT"]
    assert "The store is back" in server.log
