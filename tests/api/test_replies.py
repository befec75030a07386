"""What clients get back, from a model whose reply the test chooses."""

import json

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support import scripted
from tests.support.server import CHAT, UNCACHED, events, user


@pytest.fixture
def server(scripted_server):
    return scripted_server


def say(server, text, **fields):
    """The reply's text and stop reason, once it is known that streaming gives the same."""
    whole = server.chat(text, UNCACHED, **fields).json()
    ChatCompletion.model_validate(whole, strict=True)
    chunks, done = events(server.chat(text, UNCACHED, stream=True, **fields))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    (choice,), parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    assert done
    assert parts[0]["delta"]["role"] == "assistant"
    assert (
        "".join(part["delta"].get("content", "") for part in parts) == choice["message"]["content"]
    )
    for field in ("finish_reason", "stop_reason"):
        assert [part[field] for part in parts] == [None] * (len(parts) - 1) + [choice[field]]
    return choice["message"]["content"], choice["finish_reason"], choice["stop_reason"]


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("red green blue", {"stop": ["een b"]}, ("red gr", "stop", "stop_sequence")),
        ("red green blue", {"stop": "blueberry"}, ("red green blue", "stop", "end_token")),
        ("red green blue", {"stop": "greet", "max_tokens": 2}, ("red gre", "length", "max_tokens")),
        ("red green", {"stop": "en", "max_tokens": 3}, ("red gre", "stop", "stop_sequence")),
        (
            "red green",
            {"max_completion_tokens": 1, "max_tokens": 9},
            ("red", "length", "max_tokens"),
        ),
        ("red", {"stop": ["red", ""]}, ("", "stop", "stop_sequence")),
        ("ok 🦉 鬱", {}, ("ok 🦉 鬱", "stop", "end_token")),
        ("ok 🦉 鬱", {"max_tokens": 5}, ("ok ", "length", "max_tokens")),
        ("a<seven>b", {}, ("a", "stop", "end_token")),
        ("a<nine>b", {}, ("a", "stop", "end_token")),
        ("a<|end|>b", {}, ("a<|end|>b", "stop", "end_token")),
        ("a\n\ndata: [DONE]\r\n", {}, ("a\n\ndata: [DONE]\r\n", "stop", "end_token")),
        ("ab", {"min_tokens": 4}, ("ab!!", "stop", "end_token")),
        ("a.b.c.d", {"min_tokens": 3, "stop": "."}, ("a.b", "stop", "stop_sequence")),
        ("x" * 1017, {"max_tokens": 20}, ("xxxx", "length", "context_length")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_where_a_reply_ends(server, text, fields, expected):
    assert say(server, text, **fields) == expected


def test_lenient_inputs_are_accepted(server):
    nulls = "stop seed n temperature logit_bias logprobs top_logprobs tools user stream_options"
    messages = [
        {"role": "developer", "content": "Be brief.", "name": None},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
    ]
    fields = dict.fromkeys(nulls.split()) | {"flavour": "mint", "response_format": {"type": "text"}}
    assert say(server, "", messages=messages, top_k=60_000, **fields)[0] == "a\nb"


def test_a_body_needs_no_content_type_and_may_have_a_bom(server):
    body = json.dumps({"messages": user("hi")}).encode("utf-8-sig")
    assert server.http.post(CHAT, content=body).json()["choices"][0]["message"]["content"] == "hi"


def test_usage_comes_last_and_only_when_asked_for(server):
    plain, _ = events(server.chat("abc", stream=True))
    chunks, _ = events(server.chat("abc", stream=True, stream_options={"include_usage": True}))
    assert not any(chunk.get("usage") for chunk in plain + chunks[:-1])
    usage = ChatCompletionChunk.model_validate(chunks[-1], strict=True).usage
    assert chunks[-1]["choices"] == []
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (6, 4, 10)
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_chat_logprobs_carry_each_tokens_bytes(server):
    reply = server.chat("red🦉", logprobs=True, top_logprobs=2).json()
    entries = ChatCompletion.model_validate(reply, strict=True).choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["red", r"\xf0", r"\x9f", r"\xa6", r"\x89"]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "red🦉"
    for entry in entries:
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx([0, -30], abs=1e-5)


def test_completion_logprobs_point_into_the_text(server):
    reply = server.complete(scripted.prompt("red green"), logprobs=0).json()
    logprobs = Completion.model_validate(reply, strict=True).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["red", " gre", "en"], [0, 3, 7])
    assert [list(top) for top in logprobs.top_logprobs] == [["red"], [" gre"], ["en"]]


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions
def test_a_list_of_prompts_is_several_requests(server):
    prompts = [scripted.prompt("ab"), scripted.prompt("x" * 20)]
    reply = server.sdk.completions.create(model="", prompt=prompts, n=2, extra_headers=UNCACHED)
    expected = ["ab", "ab", "x" * 16, "x" * 16]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5 + 23, 2 * 3 + 2 * 16)

    texts = [""] * 4
    for chunk in server.sdk.completions.create(model="", prompt=prompts, n=2, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_token_id_prompts_and_echo(server):
    ids = [scripted.USER, scripted.VOCAB - len(scripted.WORDS), scripted.END, scripted.REPLY]
    assert server.complete(ids).json()["choices"][0]["text"] == "red"
    assert [c["text"] for c in server.complete([ids, ids], echo=True).json()["choices"]] == [
        scripted.prompt("red") + "red"
    ] * 2
    text = scripted.prompt("hi")
    assert server.complete(text, echo=True).json()["choices"][0]["text"] == text + "hi"


def test_nan_logits_are_an_error_and_are_never_cached(server):
    for _ in range(2):
        response = server.chat("ab<nan>")
        assert response.status_code == 500
        assert "NaN" in response.json()["error"]["message"]
    chunks, done = events(server.chat("ab<nan>", stream=True))
    assert (chunks[-1]["error"]["type"], done) == ("server_error", False)
    with pytest.raises(openai.APIError, match="NaN"):
        list(server.sdk.chat.completions.create(model="", messages=user("<nan>"), stream=True))


def test_one_failed_choice_stops_the_others(server):
    response = server.complete(
        [scripted.prompt("<nan>"), scripted.prompt("x" * 500)], max_tokens=500
    )
    assert response.status_code == 500
    assert say(server, "next")[0] == "next"
    assert server.is_idle()


def test_models_are_listed_and_an_unknown_one_gets_the_list(server, scripted_model):
    (listed,) = server.http.get("/v1/models").json()["data"]
    assert Model.model_validate(listed, strict=True).id == str(scripted_model)
    assert server.sdk.models.retrieve(listed["id"]).id == listed["id"]
    assert server.chat("hi").json()["model"] == listed["id"]
    with pytest.raises(openai.NotFoundError, match=f"Served here: {scripted_model}") as raised:
        server.sdk.chat.completions.create(model="gpt-4o", messages=user("hi"))
    assert raised.value.code == "model_not_found"


def test_with_several_models_one_must_be_named(serve_scripted, scripted_model):
    server = serve_scripted("--model", scripted_model)
    assert server.chat("hi").json()["error"]["param"] == "model"
    assert server.chat("hi", model=str(scripted_model)).status_code == 200
    assert [worker["steps"] for worker in server.workers()] == [0, 3]


def test_the_openapi_document_describes_the_bodies(server):
    document = server.http.get("/openapi.json").json()
    body = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]
    schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert {"messages", "top_k"} <= schema["properties"].keys()
