"""Small requests in the shapes that coding agents send. `make agents` runs the real ones."""

import json

import pytest
from anthropic.types import ModelInfo
from openai.types.responses import CompactedResponse

from tests.support import scripted
from tests.support.providers.base import Plan
from tests.support.providers.clients import CLIENTS, PARAMETERS
from tests.support.server import named_events, user

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
OSLO = {"city": "Oslo"}


def said(text):
    return {"type": "text", "text": text}


def function(name, **more):
    return {"type": "function", "name": name, "parameters": PARAMETERS, "strict": False, **more}


def claude_request(build="1"):
    use = {"type": "tool_use", "id": "toolu_1", "name": "search", "input": {}}
    found = {"type": "tool_reference", "tool_name": "weather"}
    page = {"type": "search_result", "title": "Oslo", "source": "a.txt", "content": [said("Cold")]}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [found, page]}
    hosted = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    tools = [{"name": name, "input_schema": PARAMETERS} for name in ("search", "weather", "time")]
    return {
        "system": [said(f"x-anthropic-billing-header: cc_version={build};"), said("Be brief.")],
        "messages": [
            *user("Well?"),
            {"role": "system", "content": "It is Monday."},
            {"role": "assistant", "content": [hosted, use]},
            *user([result]),
            {"role": "system", "content": "Hurry."},
            {"role": "system", "content": [], "output_config": {"effort": "low"}},
        ],
        "tools": [tools[0], *(each | {"defer_loading": True} for each in tools[1:])],
        "metadata": {"user_id": "u" * 180},
        "max_tokens": 1000,
        "output_config": {"effort": "max"},
        "context_management": {"edits": []},
    }


def test_claude_codes_request_suits_every_upstream(gateway, upstream):
    upstream.takes_effort = False
    body = claude_request() | {"model": upstream.api}
    response = gateway.http.post(MESSAGES, json=body, headers={"anthropic-beta": "a"})
    assert response.status_code == 200, response.text
    heard = upstream.heard[-1]
    sent = json.dumps(heard.body)
    assert all(each in sent for each in ("It is Monday.", "Hurry.", "Cold", "a.txt"))
    if upstream.api == "anthropic":
        assert heard.body["messages"][1:3] == body["messages"][1:3]
        assert heard.body["messages"][-1] == body["messages"][-1]
        assert heard.system.startswith("x-anthropic-billing-header")
    else:
        assert (heard.system.splitlines()[0], list(heard.tools)) == (
            "Be brief.",
            ["search", "weather"],
        )
        assert "context_management" in response.headers["x-dropped-fields"]


def test_locally_its_billing_line_is_no_part_of_the_prompt(serve, tmp_path):
    model = scripted.write_model(tmp_path, context=4096)
    server = serve("--model", model, "--no-tool-triage", scripted=True)
    replies = [server.http.post(MESSAGES, json=claude_request(build)) for build in "12"]
    assert [each.headers["x-cache"] for each in replies] == ["MISS", "HIT"]
    assert replies[0].headers["x-dropped-fields"] == "context_management"


def test_thinking_that_is_disabled_needs_no_effort_of_the_upstream(gateway, upstreams):
    upstreams["openai"].takes_effort = False
    body = {"model": "openai", "messages": user("Well?"), "max_tokens": 9}
    assert gateway.http.post(MESSAGES, json=body | {"thinking": {"type": "disabled"}}).is_success


def test_no_tokens_and_hundreds_of_tools(gateway, upstream, scripted_server):
    body = {"messages": user("Well?"), "max_tokens": 0}
    tools = [{"name": f"mcp__{number}", "input_schema": PARAMETERS} for number in range(600)]
    remote = gateway.http.post(MESSAGES, json=body | {"model": upstream.api, "tools": tools})
    for reply in (remote.json(), scripted_server.http.post(MESSAGES, json=body).json()):
        assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
        assert reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"] > 0
    assert len(upstream.heard[-1].tools) == 600


def test_a_prompt_that_is_too_long_is_refused_in_anthropics_words(
    gateway, upstream, scripted_server
):
    body = {"messages": user("word " * 200_000), "max_tokens": 99}
    remote = gateway.http.post(MESSAGES, json=body | {"model": upstream.api})
    local = scripted_server.http.post(MESSAGES, json=body | {"messages": user("a" * 1100)})
    for response in (remote, local):
        message = response.json()["error"]["message"]
        assert (response.status_code, message[:18]) == (400, "prompt is too long")
        assert "truncation" not in message
    assert local.json()["error"]["message"] == "prompt is too long: 1103 tokens > 1024 maximum"


def test_anthropics_clients_list_models(gateway):
    sdk = CLIENTS["anthropic"](gateway.url, "").sdk
    listed = {each.id: ModelInfo.model_validate(each.to_dict()) for each in sdk.models.list()}
    assert (len(listed), listed["gemini"].max_input_tokens) == (4, 200_000)


def test_tools_that_items_bring_can_be_called_now_and_from_stored_history(gateway, upstream):
    upstream.checks_types = upstream.api != "responses"
    search = {"type": "tool_search", "execution": "client", "parameters": PARAMETERS}
    added = {"type": "additional_tools", "role": "developer", "tools": [function("time")]}
    past = {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search"},
    }
    fields = {"model": upstream.api, "tools": [search, function("hidden", defer_loading=True)]}
    upstream.plans = [
        Plan(calls=[(name, OSLO)]) for name in ("tool_search", "sky__weather", "time")
    ]

    def output_after(*items, **more):
        response = gateway.http.post(RESPONSES, json=fields | {"input": items} | more)
        assert response.status_code == 200, response.text
        fields["previous_response_id"] = response.json()["id"]
        return response.json()["output"][-1]

    call = output_after(added, *user("Earlier"), past, *user("Well?"), text={"verbosity": "low"})
    assert (call["type"], call["execution"], call["arguments"]) == (
        "tool_search_call",
        "client",
        OSLO,
    )
    found = {"type": "namespace", "name": "sky", "tools": [function("weather", defer_loading=True)]}
    call = output_after(
        {
            "type": "tool_search_output",
            "call_id": call["call_id"],
            "execution": "client",
            "tools": [found],
        }
    )
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    output_after({"type": "function_call_output", "call_id": call["call_id"], "output": "Cold"})
    if upstream.api != "responses":
        assert list(upstream.heard[-1].tools) == ["tool_search", "time", "sky__weather"]


def test_a_local_model_takes_verbosity_and_says_that_it_did_without(scripted_server):
    responses = scripted_server.http.post(
        RESPONSES, json={"input": "a", "text": {"verbosity": "low"}}
    )
    for response in (responses, scripted_server.chat("a", verbosity="low")):
        assert (response.status_code, response.headers["x-dropped-fields"]) == (200, "verbosity")


def test_an_item_changes_the_effort(gateway, upstreams):
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    body = {"model": "gemini", "input": [*user("Well?"), update], "reasoning": {"effort": "low"}}
    assert gateway.http.post(RESPONSES, json=body).is_success
    assert upstreams["gemini"].heard[-1].thinking == "high"


def test_a_compacted_chat_goes_on_from_its_summary(gateway, upstream):
    chat = [*user("Well?"), {"role": "assistant", "content": "A long answer."}]
    upstream.plans = [Plan("In short."), Plan("In short.")]
    compacted = gateway.sdk.responses.compact(model=upstream.api, input=chat).to_dict(
        warnings=False
    )
    assert [each["type"] for each in compacted["output"]] == ["message", "compaction"]
    # The SDK has no type for the user's message, though OpenAI returns it too.
    CompactedResponse.model_validate(compacted | {"output": compacted["output"][1:]})
    body = {"model": upstream.api, "input": [*chat, {"type": "compaction_trigger"}], "stream": True}
    *_, done, _ = named_events(gateway.http.post(RESPONSES, json=body))

    for items in (compacted["output"], [done["item"]]):
        gateway.sdk.responses.create(model=upstream.api, input=[*items, *user("Go on.")])
        heard = upstream.heard[-1]
        assert "In short." in str([heard.said, heard.signed])
        assert "A long answer" not in json.dumps(heard.body)


def test_a_summary_that_was_cut_short_replaces_nothing(gateway, upstreams):
    upstreams["gemini"].plans = [Plan("In sh", ending="length")]
    response = gateway.http.post(f"{RESPONSES}/compact", json={"model": "gemini", "input": "Well?"})
    assert (response.status_code, response.json()["error"]["code"]) == (500, "compaction_failed")


def test_input_tokens_are_those_that_the_response_would_have(scripted_server):
    responses = scripted_server.sdk.responses
    fields = {"input": "Two", "previous_response_id": responses.create(input="One").id}
    assert (
        responses.input_tokens.count(**fields).input_tokens
        == responses.create(**fields).usage.input_tokens
    )


@pytest.mark.parametrize(
    ("api", "sign"), [("responses", "response.in_progress"), ("anthropic", "ping")]
)
def test_a_silent_stream_is_kept_alive_with_events(gateway, upstreams, api, sign):
    upstreams["openai"].plans = [Plan("Late", wait=1.3) for _ in range(2)]
    client = CLIENTS[api](gateway.url, "openai")
    assert client.ask("Well?").text == "Late"
    path, name = (RESPONSES, "input") if api == "responses" else (MESSAGES, "messages")
    body = client.fields | {name: user("Well?"), "stream": True}
    before, _, after = gateway.http.post(path, json=body).text.partition(": x-served-by")
    assert f"event: {sign}\n" in before
    assert "response.created" not in after


def test_a_websocket_is_turned_away_with_the_status_that_ends_codexs_tries(gateway):
    assert gateway.http.get(RESPONSES, headers={"upgrade": "websocket"}).status_code == 426
