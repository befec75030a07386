"""A request reaches its upstream as it was written, and the reply comes back whole."""

import json
import time

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.support.fake_upstream import KEY, after, chunk, event
from tests.support.server import CHAT, UNCACHED, bearer, events, named_events, text, user

CACHED = {"cache_control": {"type": "ephemeral"}}
SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": "low"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "S", **CACHED}]},
    {
        "role": "user",
        "name": "ana",
        "content": [
            IMAGE,
            {"type": "text", "text": "What?"},
            {"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}},
            {"type": "file", "file": {"file_id": "file-1"}},
        ],
    },
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Hm",
        "tool_calls": [CALL | SIGNED],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "r", **CACHED},
    {"role": "assistant", "content": "So.", "reasoning": "Ah", "reasoning_details": [{"a": 1}]},
    {"role": "user", "content": "And?"},
]
FIELDS = {
    "tools": [
        {"type": "function", "function": {"name": "f"}, **CACHED},
        {"type": "custom", "custom": {"name": "g"}},
    ],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "own", "schema": {}}},
    "reasoning_effort": "high",
    "verbosity": "low",
    "stop": "x",
    "temperature": 0,
    "user": "someone",
    "thinking": {"type": "enabled"},
}
CITATION = {"url": "https://example.com", "title": "T", "start_index": 0, "end_index": 2}
DETAIL = {"type": "reasoning.text", "index": 0}
OF_CHUNK = {"system_fingerprint": "fp", "citations": ["https://example.com"]}
USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 5,
    "total_tokens": 14,
    "cost": 0.5,
    "prompt_tokens_details": {"cached_tokens": 4, "audio_tokens": 1},
    "completion_tokens_details": {"reasoning_tokens": 3, "audio_tokens": 0},
}
RICH = [
    {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]},
    *(
        each | OF_CHUNK
        for each in [
            chunk("", role="assistant"),
            chunk(reasoning_content="H", reasoning_details=[DETAIL | {"text": "H"}]),
            chunk([{"type": "thinking", "thinking": [{"type": "text", "text": "m"}]}]),
            chunk(reasoning_details=[DETAIL | {"text": "m", "signature": "s"}]),
            chunk([{"type": "text", "text": "Hi"}]),
            chunk(annotations=[{"type": "url_citation", "url_citation": CITATION}]),
            chunk(tool_calls=[{"index": 0, "id": "up_1", "function": {"name": "f"}, **SIGNED}]),
            chunk(tool_calls=[{"index": 0, "function": {"arguments": "{}"}}]),
            {
                "choices": [
                    {"delta": {}, "finish_reason": "tool_calls", "native_finish_reason": "X"}
                ]
            },
        ]
    ),
    {"choices": [], "usage": USAGE},
]
RICH_MESSAGE = {
    "role": "assistant",
    "content": "Hi",
    "reasoning_content": "Hm",
    "reasoning_details": [DETAIL | {"text": "Hm", "signature": "s"}],
    "annotations": [{"type": "url_citation", "url_citation": CITATION}],
    "tool_calls": [CALL | {"id": "up_1"} | SIGNED],
}


@pytest.fixture
def upstream(fake):
    return fake()


@pytest.fixture
def server(front, upstream):
    return front(upstream.url)


def refuse(name, words, status=400):
    """A rule for an upstream that does not know this field."""
    error = {"error": {"message": words.format(name)}}

    def rule(body):
        sent = json.dumps(body).replace('"role": "user"', "")
        return (status, {}, error) if f'"{name}"' in sent else None

    return rule


def test_the_request_arrives_as_written_and_all_of_it_is_in_the_cache_key(server, upstream):
    own = {"early_stop": {"deadline_ms": 90_000}, "truncation": "auto", "priority": 1}
    redirecting = {"api_base": "x", "Model": "x", "models": ["x"], "extra_body": {"model": "x"}}
    body = {"messages": MESSAGES, **FIELDS}
    assert server.http.post(CHAT, json=body | own | redirecting).is_success
    ours = {"model": "remote", "stream": True, "stream_options": {"include_usage": True}}
    assert upstream.bodies == [body | ours | {"extra_body": {}}]

    written = json.dumps(body)
    changed = [written.replace(old, f"{old}2") for old in ("AA==", "c2ln", "own", "enabled", "Ah")]
    results = [
        server.http.post(CHAT, content=each).headers["x-cache"]
        for each in [written, *changed, written]
    ]
    assert results == ["MISS"] * 6 + ["HIT"]


def test_the_reply_is_the_same_whole_cached_streamed_and_stored(server, upstream):
    upstream.rule = lambda _: (200, {}, RICH)
    whole, cached = (server.chat("hi", temperature=0).json() for _ in range(2))
    for reply in (whole, cached):
        (choice,) = reply["choices"]
        assert choice["message"] == RICH_MESSAGE | {"refusal": None}
        assert (choice["native_finish_reason"], reply["usage"]) == ("X", USAGE)
        assert (
            reply.items() >= (OF_CHUNK | {"prompt_filter_results": [{"prompt_index": 0}]}).items()
        )

    state = ChatCompletionStreamState()
    for each in events(server.chat("hi", stream=True, conversation="c", messages=MESSAGES))[0]:
        state.handle_chunk(ChatCompletionChunk.construct(**each))
    streamed = state.current_completion_snapshot.choices[0].message.model_dump(exclude_none=True)
    del streamed["tool_calls"][0]["index"]
    assert streamed == RICH_MESSAGE

    server.chat("more", conversation="c")
    *history, said, _ = upstream.bodies[-1]["messages"]
    assert [each | {"content": each["content"] or None} for each in history] == MESSAGES
    assert said == RICH_MESSAGE


def test_responses_pass_images_on_and_bring_the_reply_back(server, upstream):
    upstream.rule = lambda _: (200, {}, RICH)
    image = {"type": "input_image", "image_url": IMAGE["image_url"]["url"], "detail": "low"}
    body = {
        "input": [{"role": "user", "content": [image]}],
        "tools": [{"type": "function", "name": name} for name in "fg"],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "name": "own", "schema": {}}},
        "prompt_cache_key": "k",
        "stream": True,
    }
    response = named_events(server.http.post("/v1/responses", json=body))[-1]["response"]
    (sent,) = upstream.bodies
    assert (sent["messages"][0]["content"], len(sent["tools"])) == ([IMAGE], 2)
    assert all(sent[name] == FIELDS[name] for name in ("tool_choice", "response_format"))
    assert sent["prompt_cache_key"] == "k"

    _, message, call = response["output"]
    assert message["content"][0]["annotations"] == [{"type": "url_citation", **CITATION}]
    assert (call["call_id"], call["extra_content"]) == ("up_1", SIGNED["extra_content"])
    assert server.http.get(f"/v1/responses/{response['id']}").json() == response
    stored = server.http.get(f"/v1/responses/{response['id']}/input_items").json()
    assert stored["data"][0]["content"] == [image]
    server.http.post("/v1/responses", json={"input": [call]})
    assert upstream.bodies[-1]["messages"][0]["tool_calls"] == RICH_MESSAGE["tool_calls"]


def test_a_refusal_stays_a_refusal(server, upstream):
    upstream.rule = lambda _: (
        200,
        {},
        [chunk(refusal="I can"), chunk(None, "stop", refusal="not")],
    )
    message = server.chat("hi").json()["choices"][0]["message"]
    assert (message["content"], message["refusal"]) == (None, "I cannot")
    found = named_events(server.http.post("/v1/responses", json={"input": "hi", "stream": True}))
    (item,) = found[-1]["response"]["output"]
    assert item["content"] == [{"type": "refusal", "refusal": "I cannot"}]
    assert [each["delta"] for each in found if "delta" in each] == ["I cannot"]


def test_a_finish_reason_that_is_not_known_is_no_clean_stop(server, upstream):
    upstream.rule = lambda _: (200, {}, [chunk("a", "insufficient_system_resource")])
    for _ in range(2):
        reply = server.chat("hi", temperature=0)
        (choice,) = reply.json()["choices"]
        assert (choice["finish_reason"], choice["stop_reason"], reply.headers["x-cache"]) == (
            *("insufficient_system_resource", "interrupted", "MISS"),
        )
    assert server.sdk.responses.create(model="", input="hi").status == "incomplete"


def test_a_client_gets_headers_and_comments_while_the_upstream_thinks(server, upstream):
    def failing():
        yield from (b"" for _ in after(1.5))
        yield event({"error": {"message": "Too long", "code": 400}})

    upstream.cues = [(200, {}, after(1.5)), (200, {}, failing())]
    for ending in ("[DONE]", '"message":"Too long"'):
        with server.http.stream(
            "POST", CHAT, json={"messages": user("hi"), "stream": True}
        ) as reply:
            first, *rest = filter(None, reply.iter_lines())
        assert (reply.status_code, first, ending in rest[-1]) == (200, ": keep-alive", True)


def test_a_stream_that_flows_gets_no_comments(server, upstream):
    def flowing():
        for _ in range(8):
            yield event(chunk("a"))
            time.sleep(0.2)
        yield event(chunk("", "stop"))

    upstream.cues = [(200, {}, flowing())]
    assert "keep-alive" not in server.chat("hi", stream=True).text.partition('"a"')[2]


UNKNOWN = [
    ("user", "[{{'type': 'extra_forbidden', 'loc': ('body', '{}')}}]"),
    ("cache_control", "tools.0.{}: Extra inputs are not permitted"),
    ("reasoning_content", "'messages.2': property '{}' is unsupported"),
    ("extra_content", 'Invalid JSON payload received. Unknown name "{}": Cannot find field.'),
    ("developer", "Invalid value: '{}'. Supported values are: 'system' and 'user'."),
]


DECIDING = {
    "guided_json": {"type": "object"},
    "guided_choice": ["a", "b"],
    "guided_regex": "a+",
    "json_schema": {"type": "object"},
    "grammar": 'root ::= "a"',
    "continue_final_message": True,
    "chat_template_kwargs": {"enable_thinking": False},
    "parallel_tool_calls": False,
    "thinking": {"type": "enabled"},
    "reasoning_effort": "high",
    "temperature": 0,
    "never_heard_of": 1,
}


def test_a_field_that_is_refused_is_left_out_only_if_it_cannot_change_the_reply(server, upstream):
    for name, words in UNKNOWN:
        upstream.rule = refuse(name, words)
        reply = server.chat("", UNCACHED, messages=MESSAGES, **FIELDS)
        assert (text(reply), name in reply.headers["x-dropped-fields"]) == ("fake", True)
        assert server.logs(f"refused {name}, so the request goes again")
    assert FIELDS.keys() - upstream.bodies[-1].keys() == {"user"}
    assert len(upstream.bodies) == 2 * len(UNKNOWN)  # no refusal is met twice

    messages = [*user("hi"), {"role": "assistant", "content": "So"}]
    for name, value in DECIDING.items():
        upstream.rule = refuse(name, "Unrecognized request argument supplied: {}")
        reply = server.chat("", UNCACHED, messages=messages, **{name: value})
        assert (reply.status_code, name in reply.json()["error"]["message"]) == (400, True)
    for name in ("image_url", "tool_choice"):
        upstream.rule = refuse(name, "Unsupported parameter: {}")
        assert server.chat("", UNCACHED, messages=MESSAGES, **FIELDS).status_code == 400

    upstream.rule = refuse("reasoning_effort", "Unknown field: {}")
    assert text(server.chat("hi", reasoning_effort="none")) == "fake"
    for said in (  # by a model that would think
        {"message": "'reasoning_effort' does not support 'none'", "code": "unsupported_value"},
        {"message": "The value 'none' of reasoning_effort is not supported"},
    ):
        upstream.cues = [(400, {}, {"error": said})]
        assert server.chat("hi", reasoning_effort="none").status_code == 400


def test_the_same_holds_for_embeddings_and_rankings(server, upstream):
    answer = {"data": [{"index": 0, "embedding": [1], "relevance_score": 1}]}
    bodies = {"embeddings": {"input": "a"}, "rerank": {"query": "a", "documents": ["a"]}}
    for path, body in bodies.items():
        for name, status in (("user", 200), ("instruction", 400)):
            rule = refuse(name, "Extra inputs are not permitted: {}")
            upstream.rule = lambda sent, rule=rule: rule(sent) or (200, {}, answer)
            reply = server.http.post(f"/v1/{path}", json=body | {name: "x"}, headers=UNCACHED)
            dropped = reply.headers.get("x-dropped-fields")
            assert (reply.status_code, dropped) == (status, name if status == 200 else None)


def test_reasoning_that_is_counted_apart_is_shown_and_charged(server, upstream):
    usage = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 925}
    upstream.cues = [(200, {}, [chunk("a", "stop"), {"choices": [], "usage": usage}])]
    shown = server.chat("hi").json()["usage"]
    assert shown.items() >= (usage | {"completion_tokens": 905}).items()
    assert shown["completion_tokens_details"] == {"reasoning_tokens": 900}
    (row,) = server.http.get("/v1/usage").json()["data"]
    assert row["completion_tokens"] == 905


def test_the_token_limit_goes_under_the_name_that_the_upstream_takes(front, upstream):
    server = front(upstream.url, flags=("--api-key", "a:key-a", "--api-key", "b:key-b"))
    server.chat("hi", bearer("key-a"), max_completion_tokens=7)
    upstream.rule = refuse("max_tokens", "'{}' is not supported. Use 'max_completion_tokens'.")
    for key in ("key-a", "key-a", "key-b"):
        assert server.chat("hi", bearer(key), max_tokens=7).is_success
    names = [next(name for name in body if name.startswith("max_")) for body in upstream.bodies]
    old, new = "max_tokens", "max_completion_tokens"
    assert names == [old, old, new, new, old, new]


def test_headers_query_and_trace_context_go_on_and_secrets_do_not_come_back(front, upstream):
    secret = "azure-secret-1234"
    entry = {"headers": {"api-key": secret}, "query": {"sig": secret[::-1]}, "drop": ["seed"]}
    server = front(upstream.url, each=entry)
    upstream.cues = [(400, {}, {"error": {"message": f"{secret} {secret[::-1]} {KEY}"}})]
    traced = {
        "x-request-id": "r-1",
        "traceparent": f"00-{'1' * 32}-{'2' * 16}-01",
        "tracestate": "a=b",
    }
    reply = server.chat("hi", traced, seed=1, provider={"sort": "price"})
    _, headers, body = upstream.requests[0]
    assert all(headers[name] == value for name, value in (traced | {"api-key": secret}).items())
    assert upstream.paths == [f"/v1/chat/completions?sig={secret[::-1]}"]
    assert ("seed" in body, "provider" in body) == (False, True)
    assert server.chat("hi", seed=1).headers["x-dropped-fields"] == "seed"
    shown = (
        server.log + reply.text + server.http.get("/status").text + server.http.get("/metrics").text
    )
    assert not any(each in shown for each in (secret, secret[::-1], KEY))


def test_proxy_variables_work_or_stop_the_start(front, fake):
    proxy = fake("by proxy")
    direct = fake("direct")
    address = proxy.url.removeprefix("http://").removesuffix("/v1")
    cleared = dict.fromkeys(("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY"), "")
    assert text(front(direct.url, env=cleared | {"http_proxy": address}).chat("hi")) == "by proxy"
    socks = cleared | {"all_proxy": f"socks://user:hidden@{address}"}
    assert (
        text(front(direct.url, env=socks | {"no_proxy": "[::1], 127.0.0.0/8"}).chat("hi"))
        == "direct"
    )
    refused = front(direct.url, env=socks, wait=False)
    assert refused.process.wait(60) == 1
    assert refused.logs("ALL_PROXY should be")
    assert not any(word in refused.log for word in ("Traceback", "hidden"))
