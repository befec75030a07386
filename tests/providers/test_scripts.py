"""The makers' own SDKs get from the scripted upstreams what they would from the real ones, and the
scripts refuse what those would."""

import pytest
from anthropic.types import RawMessageStreamEvent
from google import genai
from google.genai import errors, types
from openai.types.chat import ChatCompletionChunk
from pydantic import TypeAdapter

from tests.support.fake_upstream import KEY
from tests.support.providers.base import Heard, Plan
from tests.support.providers.clients import CLIENTS, PARAMETERS, Client, Got
from tests.support.server import RESPONSE_EVENT

CALLS = [("weather", {"city": "Oslo"}), ("time", {"city": "Köln"})]
FULL = Plan("Let me see.", "Two cities.", CALLS)
EVENT_TYPES = {
    "openai": TypeAdapter(ChatCompletionChunk),
    "responses": RESPONSE_EVENT,
    "anthropic": TypeAdapter(RawMessageStreamEvent),
    "gemini": TypeAdapter(types.GenerateContentResponse),
}


@pytest.mark.parametrize("plan", [FULL, Plan("No.", ending="refusal"), Plan("A", ending="length")])
def test_every_event_is_of_its_sdks_type(start_upstream, plan):
    for api, kind in EVENT_TYPES.items():
        events = [each for each in start_upstream(api).events(plan, Heard({})) if each != "[DONE]"]
        assert len([kind.validate_python(each) for each in events]) > 1


@pytest.mark.parametrize("api", CLIENTS)
def test_an_sdk_runs_a_tool_loop_on_its_own_script(start_upstream, api):
    upstream = start_upstream(api)
    upstream.plans = [FULL, Plan("Cold.")]
    client = CLIENTS[api](upstream.root, upstream.model, tools=["weather", "time"], effort="low")
    got = client.ask("Well?", with_media=True)
    assert got == Got(FULL.text, FULL.thought, CALLS, "", (100, 60, 25, 15))
    assert client.give("-3", "noon").text == "Cold."
    heard = upstream.heard[-1]
    assert (heard.calls, heard.results) == (CALLS, ["-3", "noon"])
    assert heard.signed == ([] if api == "openai" else [FULL.thought])


@pytest.mark.parametrize("api", CLIENTS)
def test_a_script_refuses_unknown_fields_and_calls_with_no_result(start_upstream, api):
    upstream = start_upstream(api)
    upstream.plans = [FULL]
    client = CLIENTS[api](upstream.root, upstream.model, tools=["weather", "time"])
    client.ask("Well?")
    with pytest.raises(Client.sdk_errors, match="400"):
        client.ask("Never mind.")
    client.fields["extra_body"] = {"colour": "red"}
    with pytest.raises(Client.sdk_errors, match="colour"):
        client.give("-3", "noon")


@pytest.mark.parametrize("api", ["responses", "anthropic"])
def test_a_script_refuses_another_ones_signature(start_upstream, api):
    first, second = start_upstream(api), start_upstream(api)
    first.plans = [FULL]
    client = CLIENTS[api](first.root, first.model, tools=["weather", "time"])
    client.ask("Well?")
    client.sdk = CLIENTS[api](second.root, second.model).sdk
    with pytest.raises(Client.sdk_errors, match=r"signature|encrypted"):
        client.give("-3", "noon")


def test_googles_sdk_runs_a_tool_loop_and_must_send_the_signature_back(start_upstream):
    upstream = start_upstream("gemini")
    upstream.plans = [FULL, Plan("Cold.")]
    options = {"base_url": upstream.root, "client_args": {"trust_env": False}}
    functions = [{"name": name, "parameters_json_schema": PARAMETERS} for name, _ in CALLS]
    config = {"tools": [{"function_declarations": functions}]}
    with genai.Client(api_key=KEY, http_options=options) as sdk:

        def parts_after(*contents):
            chunks = sdk.models.generate_content_stream(
                model=upstream.model, contents=list(contents), config=config
            )
            return [part for chunk in chunks for part in chunk.parts]

        question = types.UserContent("Well?")
        said = types.ModelContent(parts_after(question))
        calls = [part.function_call for part in said.parts if part.function_call]
        assert [(each.name, each.args) for each in calls] == CALLS
        results = types.UserContent(
            [
                types.Part.from_function_response(name=c.name, response={"output": "x"})
                for c in calls
            ]
        )
        assert "".join(part.text for part in parts_after(question, said, results)) == "Cold."
        assert upstream.heard[-1].signed == [FULL.thought]
        for part in said.parts:
            part.thought_signature = None
        with pytest.raises(errors.ClientError, match="thought_signature"):
            parts_after(question, said, results)

        assert sdk.models.get(model=upstream.model).input_token_limit == upstream.context
        assert sdk.models.count_tokens(model=upstream.model, contents="Hi").total_tokens > 0
        embedded = sdk.models.embed_content(model=upstream.model, contents="four")
        assert embedded.embeddings[0].values == [4, 1]
