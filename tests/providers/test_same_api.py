"""Between the same API on both sides nothing is lost, whether Briskgate knows it or not."""

import json

import pytest

from tests.support.providers.base import Heard, Plan
from tests.support.providers.clients import CLIENTS
from tests.support.providers.messages import block_events
from tests.support.server import user

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CITATION = {"type": "web_search_result_location", "url": "https://example.com", "title": "T"}
CITATION |= {"cited_text": "It is cold", "encrypted_index": "aW5kZXg="}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
NOVEL = {"type": "novel", "shape": [1, {"a": None}]}


def sent_events(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


def test_a_messages_request_arrives_as_it_was_written(gateway, upstreams):
    upstream = upstreams["anthropic"]
    upstream.checks_types = False
    thinking = {"type": "thinking", "thinking": "Hm", "signature": upstream.sign("Hm")}
    redacted = {"type": "redacted_thinking", "data": upstream.sign("Hidden")}
    call = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {"a": 1}, "mood": "calm"}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, **CACHED}
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "D"},
    }
    cited = {"type": "text", "text": "Cold", "citations": [CITATION]}
    body = {
        "max_tokens": 2000,
        "system": [{"type": "text", "text": "S", **CACHED}, {"type": "text", "text": "T"}],
        "messages": [
            {"role": "user", "content": [document | {"citations": {"enabled": True}}, NOVEL]},
            {
                "role": "assistant",
                "content": [thinking, SEARCH | {"input": {}}, FOUND, redacted, cited, call],
            },
            {
                "role": "user",
                "content": [result | {"content": [NOVEL]}, {"type": "text", "text": "And?"}],
            },
        ],
        "tools": [
            {"name": "f", "input_schema": {"type": "object"}, "defer_loading": True},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 2},
        ],
        "thinking": {"type": "enabled", "budget_tokens": 1024, "display": "omitted"},
        "metadata": {"user_id": "someone"},
        "colour": "red",
    }
    headers = {"anthropic-beta": "one,two", "anthropic-version": "2030-01-01", "x-api-key": "mine"}
    response = gateway.http.post(
        "/v1/messages", json=body | {"model": "anthropic"}, headers=headers
    )
    assert response.status_code == 200, response.text
    (heard,) = upstream.heard
    assert heard.body == body | {"model": upstream.model, "stream": True}
    assert (heard.headers["anthropic-beta"], heard.headers["anthropic-version"]) == (
        "one,two",
        "2030-01-01",
    )
    assert not {"x-dropped-fields", "x-ignored-tools"} & response.headers.keys()


@pytest.mark.parametrize("streams", [True, False])
def test_a_message_comes_back_whole(gateway, upstreams, streams):
    upstream = upstreams["anthropic"]
    start, *_, ending, stop = upstream.events(Plan("x"), None)
    start["message"]["usage"]["service_tier"] = "priority"
    ending["delta"] |= {
        "stop_reason": "pause_turn",
        "container": {"id": "c", "expires_at": "2030-01-01T00:00:00Z"},
    }
    ending["usage"]["server_tool_use"] = {"web_search_requests": 1, "web_fetch_requests": 0}
    redacted = {"type": "redacted_thinking", "data": "c2VjcmV0"}
    query = [{"type": "input_json_delta", "partial_json": each} for each in ('{"q":', '"Oslo"}')]
    cited = [
        {"type": "citations_delta", "citation": CITATION},
        {"type": "text_delta", "text": "Cold"},
    ]
    events = [
        start,
        *block_events(0, redacted),
        *block_events(1, SEARCH | {"input": {}}, query),
        *block_events(2, FOUND),
        {"type": "novel_event", "a": 1},
        *block_events(3, {"type": "text", "text": ""}, cited),
        *block_events(4, {"type": "text", "text": ""}, [{"type": "text_delta", "text": "."}]),
        *block_events(5, NOVEL),
        *(ending, stop),
    ]
    upstream.plans = [Plan(events=events, pace=0.002) for _ in range(3)]
    direct = CLIENTS["anthropic"](upstream.root, upstream.model)
    relayed = CLIENTS["anthropic"](gateway.url, "anthropic", streams=streams)
    messages = []
    for client in (direct, relayed):
        client.ask("Hi")
        messages.append(
            client.last.model_dump(exclude={"id", "model"}, exclude_none=True, warnings=False)
        )
    assert messages[0] == messages[1]
    body = {"model": "anthropic", "max_tokens": 9, "messages": user("Hi"), "stream": True}
    assert {"type": "novel_event", "a": 1} in sent_events(
        gateway.http.post("/v1/messages", json=body)
    )


def test_a_responses_request_arrives_as_it_was_written(gateway, upstreams):
    upstream = upstreams["responses"]
    upstream.checks_types = False
    said = {"type": "output_text", "text": "Cold", "annotations": [NOVEL]}
    patch = {
        "type": "custom_tool_call",
        "id": "ctc_1",
        "call_id": "c",
        "name": "patch",
        "input": "+",
    }
    body = {
        "instructions": "S",
        "input": [
            {"type": "message", "role": "developer", "content": "D"},
            {
                "type": "message",
                "role": "user",
                "content": [{"type": "input_text", "text": "Hi", "mood": 1}, NOVEL],
            },
            {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [],
                "encrypted_content": upstream.sign("Hm"),
            },
            {
                "type": "web_search_call",
                "id": "ws_1",
                "status": "completed",
                "action": {"type": "search"},
            },
            {
                "type": "message",
                "role": "assistant",
                "id": "msg_1",
                "status": "completed",
                "phase": "commentary",
                "content": [said],
            },
            patch,
            {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
            NOVEL,
        ],
        "tools": [{"type": "web_search"}, {"type": "custom", "name": "patch"}],
        "tool_choice": {"type": "web_search"},
        "text": {"verbosity": "low"},
        "reasoning": {"effort": "high", "summary": "detailed"},
        "include": ["web_search_call.action.sources", "reasoning.encrypted_content"],
        "store": False,
        "colour": "red",
    }
    headers = {"openai-beta": "one"}
    response = gateway.http.post(
        "/v1/responses", json=body | {"model": "responses"}, headers=headers
    )
    assert response.status_code == 200, response.text
    (heard,) = upstream.heard
    assert heard.body == body | {"model": upstream.model, "stream": True}
    assert heard.headers["openai-beta"] == "one"


@pytest.mark.parametrize("streams", [True, False])
def test_a_response_comes_back_whole(gateway, upstreams, streams):
    upstream = upstreams["responses"]
    plan = Plan("Cold", "Hm", [("f", {"a": 1})])
    *events, completed = upstream.events(plan, Heard({"include": ["reasoning.encrypted_content"]}))
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    search["action"] = {"type": "search", "query": "Oslo"}
    searching = {"type": "response.web_search_call.searching", "output_index": 3, "item_id": "ws_1"}
    events += [
        {
            "type": "response.output_item.added",
            "output_index": 3,
            "item": search | {"status": "in_progress"},
        },
        searching,
        {"type": "response.output_item.done", "output_index": 3, "item": search},
    ]
    completed["response"]["output"].append(search)
    completed["response"]["output"][1]["phase"] = "commentary"
    completed["response"]["service_tier"] = "flex"
    upstream.plans = [Plan(events=[*events, completed], pace=0.002) for _ in range(2)]
    direct = CLIENTS["responses"](upstream.root, upstream.model, tools=["f"])
    relayed = CLIENTS["responses"](gateway.url, "responses", streams=streams, tools=["f"])
    for client in (direct, relayed):
        client.ask("Hi")
    direct.history[2]["content"][0]["logprobs"] = []
    assert relayed.history == direct.history
    assert relayed.last.service_tier == "flex"
    if streams:
        kinds = [[each.type for each in client.events] for client in (direct, relayed)]
        assert set(kinds[0]) <= set(kinds[1])


@pytest.mark.parametrize("api", ["openai", "responses", "gemini"])
def test_across_apis_a_hosted_tool_is_named_and_an_unknown_block_refused(gateway, upstreams, api):
    body = {"model": api, "max_tokens": 99, "messages": user("Hi")}
    search = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    response = gateway.http.post("/v1/messages", json=body | search)
    assert response.headers["x-ignored-tools"] == "web_search_20250305"
    for more, name in [
        (search | {"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"messages": user([NOVEL])}, "novel"),
    ]:
        response = gateway.http.post("/v1/messages", json=body | more)
        assert (response.status_code, name in response.json()["error"]["message"]) == (400, True)
