import asyncio
import json

import jsonschema
import pytest

from benchmarks.schemas import CASES
from tests.support.server import CHAT, UNCACHED, text, user
from tests.support.waiting import eventually

SLOW = {"allOf": [{"type": "string", "pattern": f"^.*a.{{{n}}}$"} for n in range(20, 60)]}


def form(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_a_model_that_talks_at_random_gives_a_valid_value_for_every_schema(
    scripted_server, scripted_model
):
    tokenizer = json.loads((scripted_model / "tokenizer.json").read_text())
    closers = {str(tokenizer["model"]["vocab"][char]): 8 for char in '"]},'}
    fields = {"temperature": 2, "logit_bias": closers | {"0": -30}, "max_tokens": 900}
    for seed, (_, schema) in enumerate(CASES):
        reply = scripted_server.chat("", response_format=form(schema), seed=seed, **fields)
        assert reply.json()["choices"][0]["finish_reason"] == "stop", (schema, text(reply))
        jsonschema.validate(json.loads(text(reply)), schema)


@pytest.mark.parametrize("response_format", [{"type": "json_object"}, form({"required": ["a"]})])
def test_the_reply_ends_with_the_token_that_closes_the_value(scripted_server, response_format):
    value = '{"a": ["}", {"b": "é\\""}]}'
    reply = scripted_server.chat(
        value + " and more", response_format=response_format, min_tokens=99
    )
    assert (text(reply), reply.json()["choices"][0]["stop_reason"]) == (value, "json")
    assert reply.json()["usage"]["completion_tokens"] == len(value.encode())


def test_a_value_cut_by_the_token_limit_says_so(scripted_server):
    reply = scripted_server.chat('{"a": 1}', response_format={"type": "json_object"}, max_tokens=3)
    assert (text(reply), reply.json()["choices"][0]["finish_reason"]) == ('{"a', "length")


def test_only_listed_properties_are_written_unless_the_schema_asks_for_more(scripted_server):
    value, schema = '{"a": 1, "b": 2}', {"properties": {"a": {"const": 1}}, "required": ["a"]}
    assert text(scripted_server.chat(value, response_format=form(schema))) == '{"a": 1}'
    schema["additionalProperties"] = True
    assert text(scripted_server.chat(value, response_format=form(schema))) == value


def test_awkward_bounds(scripted_server):
    narrow = form({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.01})
    assert 0 < float(text(scripted_server.chat("0", response_format=narrow, max_tokens=20))) < 0.01
    wide = form({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})
    assert text(scripted_server.chat("-42", response_format=wide)) == "-42"


def test_awkward_constants(scripted_server):
    assert (
        text(scripted_server.chat("", response_format=form({"const": "<|user|>"}))) == '"<|user|>"'
    )
    endless = form({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"})
    assert text(scripted_server.chat("", response_format=endless, max_tokens=3)) == '"aa'


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"enum": [1, {"id": 2**53 + 1}]}, "this enum cannot be enforced"),
        ({"type": "object", "minProperties": 2}, "this minProperties cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "no value can satisfy it"),
        ({"properties": 5, "required": 5}, "must be"),
        ({"description": "x" * 200_000}, "200,000 characters"),
    ],
)
def test_a_bad_schema_gets_400_before_any_event(scripted_server, schema, words):
    response = scripted_server.chat("a", response_format=form(schema), stream=True)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_loose_tool_is_not_held_to_a_rounded_constant(scripted_server):
    parameters = {"properties": {"id": {"type": "integer", "const": 2**53 + 1}}}
    tools = [{"type": "function", "function": {"name": "get", "parameters": parameters}}]
    script = '<tool_call>[{"name": "get", "arguments": {"id": 9007199254740993}}]</tool_call>'
    reply = scripted_server.chat(script, tools=tools, tool_choice="required").json()
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"id": 2**53 + 1}


def test_a_rule_for_text_is_refused_beside_json(scripted_server):
    response = scripted_server.chat("a", response_format=form({}), early_stop={"sentences": 1})
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        "early_stop.sentences",
    )


async def test_others_are_served_while_a_slow_schema_is_refused(replica):
    server = replica()

    def checkers():
        return [each for each in server.children() if each.cmdline()[-1].endswith(".check")]

    async with server.async_http() as http:

        async def ask(schema):
            body = {"messages": user("1"), "response_format": form(schema)}
            return await http.post(CHAT, json=body, headers=UNCACHED)

        slow = asyncio.gather(*(ask(SLOW | {"title": str(n % 2)}) for n in range(8)))
        stuck, *_ = await asyncio.to_thread(eventually, checkers)
        assert text(await ask({"const": 1})) == "1"
        assert not slow.done()
        assert all("takes over 2 s" in each.json()["error"]["message"] for each in await slow)
    assert not stuck.is_running()
    for n in range(8):  # requests that leave before a checker has started strand none
        server.chat("1", response_format=form({"const": n + 2}), early_stop={"deadline_ms": 5})
    server.chat("1", response_format=form({"const": 0}))
    idle, *others = checkers()
    assert len(others) < 6
    server.process.kill()
    eventually(lambda: not idle.is_running() or idle.status() == "zombie")
