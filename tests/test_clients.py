"""Real clients, on a real model."""

from typing import Literal

import httpx
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from briskgate.settings.schema import DEFAULT_MODEL
from tests.support.real_model import real_model, require_default_model
from tests.support.server import user

QUESTION, TOLD = "What is the capital of France?", "Ana is 31 years old and lives in Porto."


class Person(BaseModel):
    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)


class Weather(BaseModel):
    """The weather in a city."""

    city: str = Field(max_length=30)
    unit: Literal["celsius", "fahrenheit"]


def test_the_sdk_parses_and_streams_json(real):
    chat, fields = real.sdk.chat.completions, {"model": real_model(), "messages": user(TOLD)}
    person = chat.parse(**fields, response_format=Person).choices[0].message.parsed
    assert "Ana" in person.name or real_model() != DEFAULT_MODEL
    with chat.stream(**fields, response_format=Person) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == person
    response = real.sdk.responses.parse(model=real_model(), input=TOLD, text_format=Person)
    assert response.output_parsed == person


@pytest.mark.parametrize("seed", range(3))
async def test_the_async_sdk_makes_a_required_call_and_returns_its_result(real, seed):
    messages = user("What is the weather in Paris?")
    fields = {"model": real_model(), "tools": [openai.pydantic_function_tool(Weather)]}
    async with openai.AsyncOpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:
        async with client.chat.completions.stream(
            **fields, messages=messages, tool_choice="required", temperature=seed / 2, seed=seed
        ) as stream:
            (choice,) = (await stream.get_final_completion()).choices
        assert choice.finish_reason == "tool_calls"
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            assert isinstance(call.function.parsed_arguments, Weather)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "17 degrees"})
        reply = await client.chat.completions.create(**fields, messages=messages, max_tokens=8)
    assert reply.choices[0].message.content


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def langchain(real, request):
    with httpx.Client(timeout=120) as http:
        yield ChatOpenAI(
            model=real_model(),
            base_url=f"{real.url}/v1",
            api_key="unused",
            max_tokens=100,
            use_responses_api=request.param,
            http_client=http,
            extra_body={"early_stop": {"deadline_ms": 100_000}},
        )


def test_langchain_streams(langchain):
    require_default_model()
    assert "Paris" in "".join(chunk.text for chunk in langchain.stream(QUESTION))


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Person, method=method).invoke(TOLD), Person)


def test_langchain_tools(langchain):
    require_default_model()

    @tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        return f"Sunny in {city}"

    messages = [HumanMessage("What is the weather in Paris?")]
    first, *rest = langchain.bind_tools([get_weather], tool_choice="required").stream(messages)
    called = sum(rest, first)
    assert [(c["name"], c["args"]) for c in called.tool_calls] == [
        ("get_weather", {"city": "Paris"})
    ]
    messages += [called, get_weather.invoke(called.tool_calls[0])]
    assert langchain.bind_tools([get_weather]).invoke(messages).text
