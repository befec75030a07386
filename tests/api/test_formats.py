"""Gemma 4's and gpt-oss's formats through real servers and SDKs. The models follow a script."""

import json
import os
from typing import NamedTuple

import anthropic
import pytest

from tests.support import formats
from tests.support.server import UNCACHED, Server, cached_tokens, events, named_events, user
from tests.support.waiting import eventually

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Gets.", "parameters": CITY}}
    for name in ("get", "get_all")
]
OSLO = {"city": 'Oslo, }" 🦉\n'}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}}
Q = '<|"|>'


class Lines(NamedTuple):
    """How a model writes each part of a reply."""

    opening: str
    closing: str
    final: str
    end: str
    preamble: str
    call: str

    def thought(self, text):
        return self.opening + text + self.closing

    def answer(self, text):
        return self.final + text + self.end


NEXT = "<|end|><|start|>assistant"
HARMONY = Lines(
    "<|channel|>analysis<|message|>",
    NEXT,
    "<|channel|>final<|message|>",
    "<|return|>",
    f"<|channel|>commentary<|message|>Wait.{NEXT}",
    f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>"
    f"{json.dumps(OSLO, ensure_ascii=False)}<|call|>",
)
GEMMA = Lines(
    "<|channel>thought\n",
    "\n<channel|>",
    "",
    "<turn|>",
    "Wait.",
    f"<|tool_call>call:get{{city:{Q}{OSLO['city']}{Q}}}<tool_call|><|tool_response>",
)
LINES = {"gptoss": HARMONY, "gemma4_v5": GEMMA}


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("formats")
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    models = [
        {"model": str(formats.write_model(folder / name, name)), "name": name, **thinks}
        for name in LINES
    ]
    slow = formats.write_model(folder / "slow", "gptoss", step_seconds=0.02, runner="scripted")
    config = folder / "config.yaml"
    config.write_text(json.dumps({"models": [*models, {"model": str(slow), "name": "slow"}]}))
    with Server(folder / "server", cache_dir, "--config", config, scripted=True) as server:
        yield server.wait_until_ready()
        assert server.metric("worker_restarts_total") == 0


@pytest.fixture(params=LINES)
def model(request):
    return request.param


@pytest.fixture
def lines(model):
    return LINES[model]


def script(*parts):
    return f"~{''.join(parts)}~"


def reply(server, model, said, **fields):
    """The thought, the text and the calls, which must be alike whole, cached and streamed."""
    whole, cached = (server.chat(script(said), model=model, **fields) for _ in range(2))
    assert whole.status_code == 200, whole.text
    assert cached.headers["x-cache"] == "HIT"
    chunks, _ = events(server.chat(script(said), UNCACHED, model=model, stream=True, **fields))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    keys = ("reasoning_content", "content")
    streamed = tuple("".join(delta.get(key) or "" for delta in deltas) for key in keys)
    pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    for response in (whole, cached):
        message = response.json()["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        assert streamed == tuple(message.get(key) or "" for key in keys)
        for key in ("name", "arguments"):
            assert "".join(c[key] for c in calls) == "".join(p.get(key) or "" for p in pieces)
    return *streamed, [(call["name"], json.loads(call["arguments"])) for call in calls]


def test_a_thought_is_split_from_the_answer_and_counted(server, model, lines):
    said = lines.thought("Hm.\nSo") + lines.answer("Yes. No.")
    assert reply(server, model, said) == ("Hm.\nSo", "Yes. No.", [])
    assert reply(server, model, lines.answer("Plain")) == ("", "Plain", [])
    assert reply(server, model, said, stop=["So", "No"]) == ("Hm.\nSo", "Yes. ", [])
    assert reply(server, model, said, max_tokens=3) == ("", "", [])
    whole = server.chat(script(said), model=model, logprobs=True).json()
    (choice,) = whole["choices"]
    assert "".join(each["token"] for each in choice["logprobs"]["content"]) == "Yes. No."
    assert choice["stop_reason"] == "end_token"
    thought_tokens = {"gptoss": 10 + 6 + 11, "gemma4_v5": 9 + 6 + 2}[model]
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == thought_tokens


def test_text_that_spells_a_marker_is_text_and_a_stray_marker_is_refused(server, model, lines):
    spelled = lines.closing + lines.call
    hidden = spelled.replace("<", "<¦")
    said = lines.thought(hidden) + lines.answer(hidden)
    assert reply(server, model, said, tools=TOOLS) == (spelled.rstrip(), spelled, [])
    stray = "<|message|>" if model == "gptoss" else "<|channel>"
    said = lines.thought(f"a{stray}b") + lines.answer(f"c{stray}d")
    assert reply(server, model, said) == ("a!b", "c!d", [])


def test_a_budget_closes_the_thought_and_the_answer_follows(server, model, lines):
    lost = {"gptoss": 11, "gemma4_v5": 2}[model] * "x"  # in place of the tokens that close it
    budget = {"early_stop": {"reasoning_tokens": 3}}
    for thought in ("abc", "ab🦉"):
        said = lines.opening + thought + lost + lines.answer("Yes")
        assert reply(server, model, said, **budget) == (thought, "Yes", [])
    said = lines.opening + "abc" + lost + lines.call
    assert reply(server, model, said, tools=TOOLS, **budget) == ("abc", "", [("get", OSLO)])


def test_effort_reaches_the_template_and_none_leaves_no_thought(server):
    def prompt_tokens(model, effort):
        said = script(LINES[model].answer("Hi"))
        whole = server.chat(said, model=model, reasoning_effort=effort).json()
        return whole["usage"]["prompt_tokens"]

    efforts = {"none": "low", "minimal": "low", "medium": "medium", "max": "high"}
    assert len({prompt_tokens("gptoss", each) - len(efforts[each]) for each in efforts}) == 1
    assert prompt_tokens("gemma4_v5", "none") < prompt_tokens("gemma4_v5", "low")
    said = "<|channel|>analy<|message|>Yes<|return|>"
    assert reply(server, "gptoss", said, reasoning_effort="none") == ("", "Yes", [])
    for closing in ("<channel|>", "x"):  # it closes an empty thought, or is made to
        said = GEMMA.opening + closing + GEMMA.answer("Yes")
        assert reply(server, "gemma4_v5", said, reasoning_effort="none") == ("", "Yes", [])
    said = GEMMA.opening + "x" * 300 + "<turn|>"
    assert reply(server, "gemma4_v5", said, reasoning_effort="minimal")[0] == "x" * 256


def test_a_deadline_closes_the_thought_in_time(server):
    said = script(HARMONY.opening, "x" * 400)
    response = server.chat(said, model="slow", stop="x", early_stop={"deadline_ms": 4000})
    (choice,) = response.json()["choices"]
    assert choice["message"]["reasoning_content"].startswith("x")
    assert choice["stop_reason"] == "stop_sequence"


def test_a_grammar_holds_the_answer_and_not_the_thought(server, model, lines):
    thought = lines.thought("no {")
    value = '{"city": "a"}'
    assert reply(server, model, thought + lines.answer(value), **JSON) == ("no {", value, [])
    assert reply(server, model, lines.answer(value), **JSON) == ("", value, [])
    said = thought + lines.answer("yep")
    assert reply(server, model, said, guided_choice=["yes", "no"]) == ("no {", "yes", [])
    assert reply(server, model, said, guided_regex="[a-z]+") == ("no {", "yep", [])
    either = {"tools": TOOLS, **JSON}
    assert reply(server, model, thought + lines.answer(value), **either)[1:] == (value, [])
    assert reply(server, model, thought + lines.call, **either)[1:] == ("", [("get", OSLO)])


def test_tool_choice_decides_between_text_and_calls(server, model, lines):
    def ask(said, choice):
        fields = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 200}
        return reply(server, model, lines.thought("Hm") + said, **fields)[1:]

    call = [("get", OSLO)]
    assert ask(lines.call, "auto") == ask(lines.call, "required") == ("", call)
    assert ask(lines.preamble + lines.call, "auto") == ("Wait.", call)
    assert ask(lines.answer("No"), "auto") == ("No", [])
    assert ask(lines.call, "none")[1] == []
    assert ask(lines.call.replace("city", "town"), "auto") == ("", call)
    unwilling = lines.call.replace("<|tool_call>", "N").replace("commentary", "cxmmentary")
    assert ask(unwilling, "required") == ("", call)
    named = {"type": "function", "function": {"name": "get_all"}}
    assert ask(lines.call.replace("get", "get_xyz"), named) == ("", [("get_all", OSLO)])
    whole = server.chat(script(lines.call), model=model, tools=TOOLS).json()
    assert whole["choices"][0]["finish_reason"] == "tool_calls"


def test_a_reply_that_may_call_does_not_end_within_its_thought(server, model, lines):
    end = "<|call|>" if model == "gptoss" else "<|tool_response>"
    said = lines.thought("{}" + end) + lines.call
    assert reply(server, model, said, tools=TOOLS) == ("{}!", "", [("get", OSLO)])


def test_gemma_calls_in_parallel_and_from_within_a_thought(server):
    one = GEMMA.call.removesuffix("<|tool_response>")
    quoted = GEMMA.call.replace("Oslo", '<¦|"|>')
    said = f"{GEMMA.opening}Hm{one}{quoted}"
    second = {"city": OSLO["city"].replace("Oslo", Q)}
    calls = [("get", OSLO), ("get", second)]
    assert reply(server, "gemma4_v5", said, tools=TOOLS) == ("Hm", "", calls)
    assert reply(server, "gemma4_v5", said, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]


@pytest.mark.parametrize(
    "heading",
    [
        " to=functions.get<|channel|>commentary json<|message|>",
        " to=functions.get<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.get<|message|>",
        "<|channel|>analysis to=functions.get <|constrain|>json<|message|>",
        "<|channel|>comment??? to=functions.get <|constrain|>????<|message|>",
    ],
)
def test_gpt_oss_may_head_a_call_in_other_ways_but_not_garble_it(server, heading):
    said = HARMONY.thought("Hm") + heading + '{"city": "a"}<|call|>'
    assert reply(server, "gptoss", said, tools=TOOLS) == ("Hm", "", [("get", {"city": "a"})])


def test_gpt_oss_may_call_in_place_of_a_thought_but_is_not_driven_to(server):
    def ask(said, **fields):
        return reply(server, "gptoss", said, tools=TOOLS, max_tokens=200, **fields)

    call = HARMONY.call.replace("commentary", "analysis")
    budget = {"early_stop": {"reasoning_tokens": 3}}
    assert ask(call) == ask(call, **budget) == ("", "", [("get", OSLO)])
    # The script's letters are refused, and those of `commentary` take their place.
    again = HARMONY.preamble.replace("commentary", "analysis??") + HARMONY.answer("No")
    assert ask(again, reasoning_effort="none") == ("", "Wait.\n\nNo", [])
    assert ask(HARMONY.thought("abc") + again, **budget) == ("abc", "Wait.\n\nNo", [])


def test_a_preamble_and_an_answer_are_paragraphs(server):
    said = HARMONY.preamble + HARMONY.answer("Done.")
    assert reply(server, "gptoss", said, tools=TOOLS) == ("", "Wait.\n\nDone.", [])


def test_a_thought_or_an_answer_is_continued(server, model, lines):
    def go_on(said, fields=None, **begun):
        messages = [*user(script(said)), {"role": "assistant", "content": "", **begun}]
        return reply(
            server, model, "", messages=messages, continue_final_message=True, **fields or {}
        )

    said = lines.thought("Hm so") + lines.answer("Yes it is")
    assert go_on(said, reasoning_content="Hm") == (" so", "Yes it is", [])
    assert go_on(said, reasoning_content="Hm so", content="Yes ") == ("", "it is", [])
    assert go_on(lines.answer("Yes it is"), content="Yes") == ("", " it is", [])
    said = lines.final + "Yes" + (NEXT if model == "gptoss" else "") + lines.call
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert go_on(said, required, content="Yes") == ("", "", [("get", OSLO)])


def test_a_tool_loop_reads_nothing_twice_whether_stored_or_resent(server, model, lines):
    def ask(messages, **fields):
        return server.chat("", UNCACHED, model=model, tools=TOOLS, messages=messages, **fields)

    question = user(script(lines.thought("Look it up"), lines.preamble, lines.call))
    first = ask(question, conversation=model).json()
    said = first["choices"][0]["message"]
    result = {
        "role": "tool",
        "tool_call_id": said["tool_calls"][0]["id"],
        "content": script(lines.thought("Got it"), lines.answer("Cold")),
    }
    resent = ask([*question, said, result])
    stored = ask([result], conversation=model)
    assert cached_tokens(resent) >= first["usage"]["total_tokens"] - 1
    assert cached_tokens(stored) >= resent.json()["usage"]["prompt_tokens"] - 1
    for response in (resent, stored):
        message = response.json()["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Got it", "Cold")


def test_a_reply_goes_on_in_its_section_on_another_worker(serve, tmp_path):
    model = formats.write_model(tmp_path / "model", "gptoss", step_seconds=0.01)
    server = serve("--model", model, "--workers", 2, scripted=True)
    said = script(HARMONY.thought("x" * 50), HARMONY.call.replace("Oslo", "y" * 200))
    arguments = ""
    has_killed = False
    for chunk in server.sdk.chat.completions.create(
        model="", messages=user(said), tools=TOOLS, stream=True
    ):
        for call in chunk.choices[0].delta.tool_calls or ():
            arguments += call.function.arguments or ""
        if "y" in arguments.removeprefix('{"city') and not has_killed:
            os.kill(eventually(lambda: [w for w in server.workers() if w["running"]])[0]["pid"], 9)
            has_killed = True
    assert has_killed
    assert json.loads(arguments) == {"city": OSLO["city"].replace("Oslo", "y" * 200)}


def test_tokens_that_the_generation_config_suppresses_are_never_chosen(serve, tmp_path):
    model = formats.write_model(tmp_path / "model", "gemma4_v5")
    token = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["x"]
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [token, 10**6]}))
    server = serve("--model", model, scripted=True)
    for fields in ({}, {"logit_bias": {token: 100}}):
        whole = server.chat(script(GEMMA.answer("axb")), **fields).json()
        assert whole["choices"][0]["message"]["content"] == "a!b"


def test_responses_run_a_tool_loop(server, model, lines):
    tools = [{"type": "function", **each["function"]} for each in TOOLS]
    question = user(script(lines.thought("Hm"), lines.preamble, lines.call))
    body = {"model": model, "input": question, "tools": tools, "stream": True}
    first = named_events(server.http.post("/v1/responses", json=body))[-1]["response"]
    thought, text, call = first["output"]
    assert [each["content"][0]["text"] for each in (thought, text)] == ["Hm", "Wait."]
    assert (call["name"], json.loads(call["arguments"])) == ("get", OSLO)

    output = script(lines.thought("So"), lines.answer("Cold"))
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
    for fields in (
        {"input": [result], "previous_response_id": first["id"]},
        {"input": [*question, thought, text, call, result]},
    ):
        second = server.sdk.responses.create(
            model=model, tools=tools, extra_headers=UNCACHED, **fields
        )
        assert (second.output[0].content[0].text, second.output_text) == ("So", "Cold")
        cached = second.usage.input_tokens_details.cached_tokens
        assert cached >= first["usage"]["total_tokens"] - 1


def test_messages_run_a_tool_loop(server, model, lines):
    fields = {
        "model": model,
        "max_tokens": 2000,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "tools": [{"name": "get", "input_schema": CITY}],
    }
    question = user(script(lines.thought("Hm"), lines.preamble, lines.call))
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(messages=question, **fields) as stream:
            first = stream.get_final_message()
        thought, text, call = first.content
        assert (thought.thinking, text.text, call.input) == ("Hm", "Wait.", OSLO)
        assert first.stop_reason == "tool_use"

        output = script(lines.thought("So"), lines.answer("Cold"))
        result = {"type": "tool_result", "tool_use_id": call.id, "content": output}
        said = {"role": "assistant", "content": first.content}
        second = client.messages.create(messages=[*question, said, *user([result])], **fields)
    assert (second.content[0].thinking, second.content[1].text) == ("So", "Cold")
    read = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= read + first.usage.output_tokens - 1
