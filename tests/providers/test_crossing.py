"""Each client API with each upstream API, through the makers' SDKs."""

import secrets

import pytest

from tests.support.providers.base import Plan
from tests.support.providers.clients import CLIENTS, PARAMETERS, Client, Got
from tests.support.server import CHAT, user

CALLS = [("weather", {"city": "Oslo"}), ("time", {"city": "Köln"})]
TOOLS = ["weather", "time"]
USAGE = (100, 60, 25, 15)


@pytest.fixture(params=CLIENTS)
def connect(request, gateway, upstream):
    return lambda **options: CLIENTS[request.param](gateway.url, upstream.api, **options)


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def streams(request):
    return request.param


def signed_by(upstream, *thoughts):
    return [] if upstream.api == "openai" else list(thoughts)


def test_a_chat_with_media_and_a_schema(connect, upstream, streams):
    upstream.plans = [Plan("Hello 🦉."), Plan('{"city": "Oslo"}')]
    client = connect(streams=streams, system="Be brief.", schema=PARAMETERS)
    assert client.ask("Hi", with_media=True) == Got("Hello 🦉.", "", [], "", USAGE)
    assert client.ask("Where?").text == '{"city": "Oslo"}'
    heard = upstream.heard[-1]
    assert heard.system == "Be brief."
    assert heard.said == [("user", "Hi"), ("assistant", "Hello 🦉."), ("user", "Where?")]
    assert heard.media == ["image/png", "application/pdf"]
    assert heard.schema == PARAMETERS
    assert not upstream.refusals


def test_a_tool_loop_brings_each_signature_back(connect, upstream, streams):
    upstream.plans = [
        Plan("Let me see.", "Two cities.", CALLS, pace=0.002),
        Plan(thought="Once more.", calls=CALLS[:1]),
        Plan("Cold.", "That will do."),
    ]
    client = connect(streams=streams, tools=TOOLS, effort="high")
    assert client.ask("Well?") == Got("Let me see.", "Two cities.", CALLS, "", USAGE)
    assert client.give("-3", "noon").calls == CALLS[:1]
    assert client.give("-4")[:3] == ("Cold.", "That will do.", [])
    assert client.ask("Thanks.").text == upstream.api
    heard = upstream.heard[2]
    assert heard.tools == dict.fromkeys(TOOLS, PARAMETERS)
    assert (heard.calls, heard.results) == ([*CALLS, CALLS[0]], ["-3", "noon", "-4"])
    assert heard.signed == signed_by(upstream, "Two cities.", "Once more.")
    assert heard.thinking == "high"
    assert all("reasoning_content" in each for each in upstream.refusals)
    assert len(upstream.refusals) <= 1  # and from then on it is not sent


def test_a_cached_reply_keeps_its_signature(connect, upstream, streams):
    upstream.plans = [Plan(thought="Two cities.", calls=CALLS)]
    question = secrets.token_hex()
    first, second = connect(tools=TOOLS), connect(tools=TOOLS, streams=streams)
    for client in (first, second):
        client.fields["extra_body"] = {"temperature": 0}
        assert client.ask(question).calls == CALLS
    assert len(upstream.heard) == 1
    second.give("-3", "noon")
    assert upstream.heard[-1].signed == signed_by(upstream, "Two cities.")


def test_stored_history_keeps_its_signatures(gateway, upstream, streams):
    client = CLIENTS["responses"](gateway.url, upstream.api, streams=streams, tools=TOOLS)
    client.fields |= {"store": True, "include": []}
    upstream.plans = [Plan("Let me see.", "Two cities.", CALLS)]
    client.ask("Well?")
    client.give("-3", "noon")
    assert upstream.heard[-1].signed == signed_by(upstream, "Two cities.")

    client = CLIENTS["openai"](gateway.url, upstream.api, streams=streams, tools=TOOLS)
    client.fields["extra_body"] = {"conversation": secrets.token_hex()}
    upstream.plans = [Plan(thought="Again.", calls=CALLS)]
    client.ask("Well?")
    client.history = []
    client.give("-3", "noon")
    assert upstream.heard[-1].signed == signed_by(upstream, "Again.")


@pytest.mark.parametrize("ending", ["length", "refusal"])
def test_why_a_reply_ended(connect, upstream, streams, ending):
    upstream.plans = [Plan("I will not", ending=ending)]
    assert connect(streams=streams).ask("Hi") == Got("I will not", "", [], ending, USAGE)


def test_a_required_call(connect, upstream):
    upstream.plans = [Plan(calls=CALLS[:1])]
    assert connect(tools=TOOLS, must_call=True).ask("Hi").calls == CALLS[:1]
    assert upstream.heard[-1].must_call


def test_errors_reach_the_sdk_as_errors(connect, upstream, streams):
    client = connect(streams=streams)
    upstream.plans = [Plan(error=400), Plan("So far", breaks=True)]
    with pytest.raises(Client.sdk_errors, match="As planned") as raised:
        client.ask("Hi")
    assert raised.value.status_code == 400
    with pytest.raises(Client.sdk_errors, match="It broke"):
        client.ask("Hi")


def test_a_thinking_budget_goes_as_one_or_as_the_nearest_effort(gateway, upstream):
    client = CLIENTS["anthropic"](gateway.url, upstream.api, tools=TOOLS)
    client.fields["thinking"] = {"type": "enabled", "budget_tokens": 2000}
    upstream.plans = [Plan(thought="Two cities.", calls=CALLS)]
    client.ask("Hi")
    client.give("-3", "noon")
    takes_budget = upstream.api in ("anthropic", "gemini")
    assert [each.thinking for each in upstream.heard] == [2000 if takes_budget else "medium"] * 2


def test_an_image_in_a_tools_result_arrives(gateway, upstream):
    client = CLIENTS["responses"](gateway.url, upstream.api, tools=TOOLS)
    upstream.plans = [Plan(calls=CALLS)]
    client.ask("Hi")
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    client.give([{"type": "input_text", "text": "A map"}, image], "noon")
    assert (upstream.heard[-1].results, upstream.heard[-1].media) == (
        ["A map", "noon"],
        ["image/png"],
    )


@pytest.mark.parametrize(
    ("api", "field", "value"),
    [
        ("anthropic", "n", 2),
        ("anthropic", "seed", 1),
        ("anthropic", "presence_penalty", 0.5),
        ("anthropic", "response_format", {"type": "json_object"}),
        ("responses", "top_k", 5),
        ("responses", "logit_bias", {"5": 1}),
        ("gemini", "guided_choice", ["a"]),
        ("gemini", "web_search_options", {}),
        ("gemini", "colour", "red"),
    ],
)
def test_what_an_api_cannot_say_is_refused_by_name(gateway, upstreams, api, field, value):
    response = gateway.chat("Hi", model=api, **{field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert not upstreams[api].paths


def test_a_stop_sequence_and_an_early_stop_cut_the_reply(gateway, upstream):
    upstream.plans = [Plan("One. Two. Three."), Plan("One. Two. Three. Four.", pace=0.05)]
    body = {"model": upstream.api, "messages": user("Hi")}
    if upstream.api in ("responses", "gemini"):  # which do not say that they met one
        (choice,) = gateway.http.post(CHAT, json=body | {"stop": " Two"}).json()["choices"]
        assert (choice["message"]["content"], choice["stop_reason"]) == ("One.", "stop_sequence")
    reply = gateway.http.post(CHAT, json=body | {"early_stop": {"sentences": 1}})
    (choice,) = reply.json()["choices"]
    assert (choice["message"]["content"].strip(), choice["stop_reason"]) == ("One.", "sentences")


def test_an_envelope_that_was_changed_is_refused(gateway, upstreams):
    upstreams["anthropic"].plans = [Plan(thought="Two cities.", calls=CALLS[:1])]
    client = CLIENTS["openai"](gateway.url, "anthropic", tools=TOOLS)
    client.ask("Hi")
    client.history[-1]["tool_calls"][0]["id"] = client.call_ids[0][:64]
    with pytest.raises(Client.sdk_errors, match="signature was cut"):
        client.give("-3")


def test_adaptive_thinking_asks_to_be_shown_the_thoughts(gateway, upstreams):
    for api in ("responses", "gemini"):
        client = CLIENTS["anthropic"](gateway.url, api)
        client.fields |= {"thinking": {"type": "adaptive"}, "stop_sequences": ["p", "m"]}
        client.ask("Hi")
        assert client.last.stop_reason == "stop_sequence"
    assert upstreams["responses"].heard[-1].body["reasoning"] == {"summary": "auto"}
    config = upstreams["gemini"].heard[-1].body["generationConfig"]
    assert config == {"maxOutputTokens": 4096, "thinkingConfig": {"includeThoughts": True}}
