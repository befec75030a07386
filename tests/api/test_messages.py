"""Anthropic's Messages API, through its own SDK."""

import importlib
import json

import pytest

from tests.api.test_thinking import SCRIPT, TEMPLATE
from tests.api.test_tools import CITY, ONE, TWO
from tests.support import scripted
from tests.support.fake_upstream import chunk
from tests.support.server import UNCACHED, Server, user

TOOLS = [
    {"name": "get", "input_schema": CITY, "cache_control": {"type": "ephemeral"}},
    {"name": "get_time", "input_schema": {"type": "object"}},
]
OSLO = {"city": 'Oslo }" 🦉'}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("messages")
    role = "'reply' if loop.last and m.role == 'assistant' else m.role"  # for a prefill
    template = TEMPLATE.replace("m.role }}", role + " }}", 1)
    model = scripted.write_model(folder, context=4096, thinks=True, chat_template=template)
    flags = ("--model", model, "--no-tool-triage", "--api-key", "key")
    with Server(folder / "server", cache_dir, *flags, scripted=True) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def anthropic():
    """Imported only by the process that runs this file, since that takes seconds."""
    return importlib.import_module("anthropic")


@pytest.fixture
def connect(anthropic):
    clients = []

    def connect(server, key="key"):
        clients.append(anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(server, connect):
    return connect(server)


def ask(client, said, **fields):
    """Checks that the streamed message adds up to the whole one, which must fit the SDK's types."""
    messages = user(said) if isinstance(said, str) else said
    fields = {
        "model": "",
        "max_tokens": 500,
        "messages": messages,
        "extra_headers": UNCACHED,
    } | fields
    whole = client.messages.create(**fields)
    type(whole).model_validate(whole.to_dict())
    with client.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def summary(message):
    def of(block):
        return (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)

    return [*map(of, message.content), message.stop_reason, message.stop_sequence]


def test_text_system_blocks_prefill_and_each_way_to_stop(client):
    system = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    assert summary(ask(client, "<recite>", system=system)) == ["One\nTwo|", "end_turn", None]
    assert summary(ask(client, "abc", max_tokens=2)) == ["ab", "max_tokens", None]
    assert summary(ask(client, "a; b. c", stop_sequences=["b.", "; b"])) == [
        "a",
        "stop_sequence",
        "; b",
    ]
    rules = {"early_stop": {"sentences": 1}, "unknown": 1}
    assert summary(ask(client, "One. Two.", extra_body=rules)) == ["One.", "end_turn", None]
    prefilled = [*user("abcdef"), {"role": "assistant", "content": "abc"}]
    assert summary(ask(client, prefilled))[0] == "def"


def test_usage_leaves_out_cached_tokens_and_the_caches_apply(client, server):
    fields = {"model": "", "system": "A long and unusual system prompt.", "messages": user("hi")}
    total = client.messages.count_tokens(**fields).input_tokens
    first = client.messages.with_raw_response.create(
        max_tokens=9, metadata={"user_id": "ana"}, **fields
    )
    usage = first.parse().usage
    assert usage.input_tokens + usage.cache_read_input_tokens == total
    with client.messages.create(max_tokens=8, stream=True, **fields) as stream:
        start, *_ = stream
    assert (start.message.usage.input_tokens, start.message.usage.cache_read_input_tokens) == (
        1,
        total - 1,
    )

    again = client.beta.messages.with_raw_response.create(max_tokens=9, betas=["new"], **fields)
    assert (first.headers["x-cache"], again.headers["x-cache"]) == ("MISS", "HIT")
    assert (
        server.http.delete("/v1/users/ana", headers={"x-api-key": "key"}).json()["cached_replies"]
        == 1
    )
    assert client.messages.count_tokens(model="", messages=user("a" * 9000)).input_tokens == 9003


def test_thinking_has_its_own_block_and_a_budget(client):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = ask(client, SCRIPT, thinking=thinking)
    assert summary(message) == ["Hm. So", "Yes. No.", "end_turn", None]
    assert (
        ask(client, SCRIPT, thinking=thinking | {"budget_tokens": 4}).content[0].thinking in "Hm."
    )
    assert [each.type for each in ask(client, SCRIPT, thinking={"type": "disabled"}).content] == [
        "text"
    ]
    history = [*user("a"), {"role": "assistant", "content": message.content}, *user("<recite>")]
    assert summary(ask(client, history))[0] == "a|Yes. No.|"


def test_tools_under_every_choice_and_their_results(client):
    def calls(script, **choice):
        return summary(ask(client, script, tools=TOOLS, tool_choice={"type": "auto"} | choice))[:-1]

    assert calls(f"Looking. {TWO}") == ["Looking. ", ("get", OSLO), ("get_time", {}), "tool_use"]
    assert calls(TWO, disable_parallel_tool_use=True) == [("get", OSLO), "tool_use"]
    assert calls(ONE, type="none") == [ONE, "end_turn"]
    assert calls(ONE, type="any") == [("get", OSLO), "tool_use"]
    assert (
        calls(TWO.replace('"get"', '"get_time"'), type="tool", name="get_time")[0][0] == "get_time"
    )

    called = ask(client, ONE, tools=TOOLS)
    result = {"type": "tool_result", "tool_use_id": called.content[0].id, "content": "Rain"}
    history = [*user("a"), {"role": "assistant", "content": called.content}, *user([result])]
    assert "Rain" in summary(ask(client, history, tools=TOOLS))[0]
    formatted = {"format": {"type": "json_schema", "schema": CITY}}
    assert json.loads(summary(ask(client, '{"city": "a"} b', output_config=formatted))[0]) == {
        "city": "a"
    }


def test_errors_take_anthropics_form(anthropic, client, server, connect):
    def refusal(client=client, **fields):
        with pytest.raises(anthropic.APIStatusError) as caught:
            ask(client, **{"said": "hi"} | fields)
        assert caught.value.body["type"] == "error"
        return caught.value.status_code, caught.value.body["error"]["type"], caught.value.message

    assert refusal(connect(server, "wrong"))[:2] == (401, "authentication_error")
    assert refusal(model="absent")[:2] == (404, "not_found_error")
    assert refusal(said="a" * 5_000_000)[:2] == (413, "request_too_large")
    assert refusal(said="a<nan>")[:2] == (500, "api_error")
    for fields, cause in (
        ({"max_tokens": -2}, "max_tokens"),
        ({"said": "a" * 5000}, "prompt is too long"),
        ({"said": user([IMAGE])}, "only text"),
        ({"said": user([{"type": "hologram"}])}, "hologram"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "requires other"),
    ):
        status, kind, message = refusal(**fields)
        assert (status, kind) == (400, "invalid_request_error")
        assert cause in message
    stream = client.messages.create(model="", max_tokens=9, messages=user("a<nan>"), stream=True)
    with pytest.raises(anthropic.APIStatusError, match="NaN"):
        list(stream)


def test_an_upstream_gets_images_results_and_an_effort(front, fake, connect):
    upstream = fake()
    client = connect(front(upstream.url))
    call = {"index": 0, "id": "call_1", "function": {"name": "get", "arguments": '{"city": '}}
    more = {"index": 0, "function": {"arguments": '"Oslo"}'}}
    usage = {
        "prompt_tokens": 50,
        "completion_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 20},
    }
    events = [chunk(reasoning_content="Hm"), chunk("So"), chunk(tool_calls=[call])]
    events += [chunk(None, "tool_calls", tool_calls=[more]), {"choices": [], "usage": usage}]
    upstream.rule = lambda _: (200, {}, events)
    used = {"type": "tool_use", "id": "toolu_1", "name": "get", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True}
    result["content"] = [{"type": "text", "text": "No city"}, IMAGE]
    message = ask(
        client,
        [*user("a"), {"role": "assistant", "content": [used]}, *user([result])],
        tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "enabled", "budget_tokens": 2000},
        metadata={"user_id": "ana"},
    )
    assert summary(message) == ["Hm", "So", ("get", {"city": "Oslo"}), "tool_use", None]
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (30, 20)
    sent = upstream.bodies[-1]
    assert (sent["reasoning_effort"], sent["user"], len(sent["tools"])) == ("medium", "ana", 2)
    assert sent["messages"][2:] == [
        {"role": "tool", "content": "Error: No city", "tool_call_id": "toolu_1"},
        *user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
    ]

    events[:] = [{"choices": [chunk("a", "stop")["choices"][0] | {"stop_reason": "END"}]}]
    assert summary(ask(client, "hi", stop_sequences=["END"])) == ["a", "stop_sequence", "END"]
    counted = client.messages.with_raw_response.count_tokens(model="remote", messages=user("hi"))
    assert counted.headers["x-token-count"] == "estimate"
