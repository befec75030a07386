import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from briskgate.api.openai.chat import ChatBody
from briskgate.api.openai.completions import CompletionBody
from tests.support import scripted
from tests.support.server import CHAT, COMPLETIONS, SCRIPTED, bearer, events, text, user
from tests.support.tokenizers import TEMPLATE, write_byte_level
from tests.support.waiting import eventually

TOOLS = [{"type": "function", "function": {"name": name}} for name in "ab"]
SAID = {"role": "assistant", "content": ""}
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
    "early_stop": {"sentences": 1},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}},
    "tools": TOOLS[:1],
    "tool_choice": "none",
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "a"},
    "truncation": "disabled",
    "reasoning": {"effort": "low"},
    "reasoning_effort": "high",
    "chat_template_kwargs": {"a": 1},
    "continue_final_message": True,
    "add_generation_prompt": False,
    "structured_outputs": {"regex": "a"},
    "guided_json": {"const": 2},
    "guided_regex": "b",
    "guided_choice": ["c"],
    "guided_grammar": 'root ::= "d"',
    "json_schema": {"const": 3},
    "grammar": 'start: "::="',
}
NOT_IN_THE_KEY = {
    *("user", "safety_identifier", "model", "stream", "stream_options", "best_of", "priority"),
    "conversation",  # its history is
}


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
        (
            CHAT,
            ChatBody,
            {"messages": [*user("each field"), SAID], "logprobs": True, "tools": TOOLS},
        ),
        (COMPLETIONS, CompletionBody, {"prompt": scripted.prompt("each field")}),
    ],
)
def test_a_change_to_any_field_misses(replica, store_flags, path, schema, base):
    server = replica(*store_flags)

    def post(**change):
        return result(server.http.post(path, json=base | {"seed": 1} | change))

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


def test_a_dropped_or_failed_reply_is_not_cached(serve_scripted, redis_server):
    server = serve_scripted("--redis-url", redis_server.url, step_seconds=0.02)
    with server.http.stream("POST", CHAT, json={"messages": user("x" * 80), "stream": True}):
        pass
    eventually(lambda: server.metric("requests_total", outcome="cancelled"))
    again = server.chat("x" * 80)
    assert (result(again), again.json()["choices"][0]["message"]["content"]) == ("MISS", "x" * 80)
    assert [server.chat("once <nan>").status_code for _ in range(2)] == [500, 500]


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


async def test_identical_calls_share_one_generation_and_outlive_the_first(
    serve_scripted, redis_server
):
    server = serve_scripted("--redis-url", redis_server.url, step_seconds=0.02)
    script = "abcdefghij" * 10
    body = {"messages": user(script), "stream": True, "stream_options": {"include_usage": True}}
    async with server.async_http() as http, AsyncExitStack() as streams:
        async with http.stream("POST", CHAT, json=body) as first:
            others = [
                await streams.enter_async_context(http.stream("POST", CHAT, json=body))
                for _ in range(2)
            ]
        await asyncio.gather(*(other.aread() for other in others))
    assert [each.headers["x-cache"] for each in (first, *others)] == ["MISS", "HIT", "HIT"]
    for other in others:
        chunks, done = events(other)
        assert done
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks[:-1]) == script
    assert server.metric("generation_tokens_total") == chunks[-1]["usage"]["completion_tokens"]
    assert server.metric("requests_total", outcome="cancelled") == 1
    assert server.metric("response_cache_requests_total", cache="shared") == 2
    assert result(server.chat(script)) == "HIT"


async def test_a_burst_of_identical_calls_is_computed_once(serve_scripted, store_flags):
    server = serve_scripted(*store_flags, step_seconds=0.01)
    async with server.async_http() as http:
        body = {"messages": user("y" * 50)}
        replies = await asyncio.gather(*(http.post(CHAT, json=body) for _ in range(20)))
    assert {text(reply) for reply in replies} == {"y" * 50}
    assert server.metric("generation_tokens_total") == 51


def test_an_operator_can_cache_sampled_replies(serve_scripted):
    server = serve_scripted("--cache-sampled")
    bias = {str(token): 30 for token in range(40, 60)}  # level with the scripted token
    first, second = (server.chat("dice", temperature=1, logit_bias=bias) for _ in range(2))
    assert (result(first), result(second), text(second)) == ("MISS", "HIT", text(first))


def test_loose_matching_ignores_only_case_and_spacing(replica, store_flags):
    loose, exact = replica(*store_flags, "--cache-matching", "loose"), replica(*store_flags)
    asked = [
        "Opening  hours, Straße 1?",
        " opening hours,\nSTRASSE 1? ",
        "Opening hours, Straße 2?",
    ]
    assert [result(loose.chat(each)) for each in asked] == ["MISS", "HIT", "MISS"]
    assert result(exact.chat("opening hours, strasse 1?")) == "MISS"
    echoes = [loose.complete(each, echo=True).json()["choices"][0]["text"] for each in "Aa"]
    assert echoes == ["A", "a"]


def test_purge_by_model_or_tenant(replica, store_flags, tmp_path):
    other = scripted.write_model(tmp_path)
    keys = ["--api-key", "a:ka", "--api-key", "b:kb", "--admin-key", "root"]
    server = replica("--model", other, *store_flags, *keys)
    models = [
        each["id"] for each in server.http.get("/v1/models", headers=bearer("ka")).json()["data"]
    ]

    def misses_after(key, **query):
        purged = server.http.delete("/v1/cache", params=query, headers=bearer(key)).json()
        missed = [
            f"{tenant}{index}"
            for tenant in "ab"
            for index, model in enumerate(models)
            if result(server.chat("hi", bearer(f"k{tenant}"), model=model)) == "MISS"
        ]
        return purged["responses"], missed

    assert misses_after("root") == (0, ["a0", "a1", "b0", "b1"])
    assert misses_after("ka") == (2, ["a0", "a1"])
    assert misses_after("kb", model=models[1]) == (1, ["b1"])
    assert misses_after("root", tenant="b") == (2, ["b0", "b1"])
    assert misses_after("root", model=models[0]) == (2, ["a0", "b0"])
    assert misses_after("root") == (4, ["a0", "a1", "b0", "b1"])
    refusals = [("ka", "tenant=b"), ("root", "tenant=*"), ("root", "modle=x"), ("root", "model=x")]
    assert [
        server.http.delete(f"/v1/cache?{query}", headers=bearer(key)).status_code
        for key, query in refusals
    ] == [403, 400, 400, 404]


def test_a_reply_does_not_wait_for_its_write_which_is_finished_at_shutdown(replica, redis_server):
    server = replica("--redis-url", redis_server.url)
    redis_server.call("CLIENT", "PAUSE", 60_000, "WRITE")
    assert result(server.chat("slow write")) == "MISS"
    assert redis_server.call("KEYS", "*default*") == []
    server.process.terminate()
    eventually(lambda: not server.is_listening())
    redis_server.call("CLIENT", "UNPAUSE")
    server.process.wait(30)
    # Forked servers share the seed of `hash`, and would agree even on a key that depended on it.
    other = replica("--redis-url", redis_server.url, command=SCRIPTED)
    assert result(other.chat("slow write")) == "HIT"


def test_a_purge_needs_only_the_caches_own_redis(replica, start_redis):
    history, caches = start_redis(), start_redis()
    server = replica("--redis-url", history.url, "--cache-redis-url", caches.url)
    assert [result(server.chat("hi")) for _ in range(2)] == ["MISS", "HIT"]
    history.stop()
    assert server.http.delete("/v1/cache").json()["responses"] == 1
    assert result(server.chat("hi")) == "MISS"
    eventually(lambda: "Other replicas were not told" in server.log)
