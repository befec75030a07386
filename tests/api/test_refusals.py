"""Bad input gets an error in OpenAI's form that names the cause."""

import json

import pytest

from briskgate.api.body import MAX_NESTING
from tests.support.server import CHAT, COMPLETIONS, text, user

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    assert len(error["message"]) < 500
    return error


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": None}, "messages", "required"),
        ({"messages": ["hi"]}, "messages[0]", "dictionary"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].tool_call_id", "required"),
        ({"messages": user([IMAGE])}, "messages[0].content", "not image"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content", "needs a string"),
        ({"messages": user(7)}, "messages[0].content", "string"),
        ({"messages": user("x" * 1100), "stream": True}, "messages", "1024 tokens"),
        ({"messages": user("x" * 1021)}, "messages", "no room for a reply"),
        ({"messages": user("word " * 200_000)}, "messages", "1024 tokens"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"top_p": 1.5}, "top_p", "less than or equal to 1"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_tokens": 10**30}, "max_tokens", "less than"),
        ({"seed": 10**30}, "seed", "less than"),
        ({"n": 129}, "n", "128"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "above the limit"),
        ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
        ({"stop": ["a"] * 33}, "stop", "at most 32"),
        ({"stop": [1]}, "stop[0]", "string"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "99999"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "-1"),
        ({"logit_bias": {"the": 1}}, "logit_bias.the", "token id"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5", "100"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "schema is missing"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_chat_fields(scripted_server, fields, param, words):
    error = refusal(scripted_server.chat("hi", **fields))
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    "prompt",
    ["", [], [""], [[]], [-1], [99_999], [10**30], [1.5], [True], ["a", 1], 7, ["a"] * 129],
)
def test_bad_prompts(scripted_server, prompt):
    assert refusal(scripted_server.complete(prompt))["param"] == "prompt"


@pytest.mark.parametrize(
    "fields", [{"suffix": "end"}, {"best_of": 3}, {"regex": "a|b"}, {"bad_words": ["a"]}]
)
def test_completion_fields_that_cannot_be_honoured(scripted_server, fields):
    assert refusal(scripted_server.complete("hi", **fields))["param"] == next(iter(fields))


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        pytest.param(b'{"prompt": "hi", "x": [%b1]}' % (b"[]," * 200_000), id="many lists"),
        pytest.param(
            b'{"prompt": "hi", "x": {%b"a": 1}}' % (b'"a" : {"}": 1},' * 20_000), id="many keys"
        ),
        b'{"prompt": "hi"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "hi", "temperature": NaN}',
        b'{"prompt": "hi", "temperature": 1e999}',
        rb'{"prompt": "cut \ud83e"}',
        rb'{"prompt": "hi", "stop": "cut \ud83e"}',
        rb'{"prompt": "hi", "user": "cut \udd89"}',
    ],
)
def test_bad_json(scripted_server, body):
    refusal(scripted_server.http.post(COMPLETIONS, content=body))
    assert "Traceback" not in scripted_server.log


def test_brackets_and_colons_in_text_count_towards_no_limit(scripted_server):
    assert text(scripted_server.chat("hi", user='\\"{[:' * 200_001)) == "hi"


def test_nesting_has_the_stated_limit(scripted_server):
    def post(depth):
        body = b'{"prompt": "hi", "x": %b1%b}' % (b"[" * (depth - 1), b"]" * (depth - 1))
        return scripted_server.http.post(COMPLETIONS, content=body)

    assert post(MAX_NESTING).status_code == 200
    for depth in (MAX_NESTING + 1, 5000):
        assert f"{MAX_NESTING} levels" in refusal(post(depth))["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_20_mb_body(scripted_server, chunked):
    body = json.dumps({"messages": user("x" * 20_000_000)}).encode()
    response = scripted_server.http.post(CHAT, content=iter([body]) if chunked else body)
    assert "4,194,304 bytes" in refusal(response, 413)["message"]


def test_wrong_paths_and_methods(scripted_server):
    assert (
        "/chat/completions"
        in refusal(scripted_server.http.post("/chat/completions"), 404)["message"]
    )
    response = scripted_server.http.get(CHAT)
    assert "GET" in refusal(response, 405)["message"]
    assert response.headers["allow"] == "POST"
