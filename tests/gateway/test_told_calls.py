"""Templates that list tools and cannot write a call, and the prompts of an agent's loop."""

import json

import pytest
from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message, Reasoning, Text, Tool, ToolCall
from briskgate.gateway.output.calls import CallParser
from tests.gateway.test_template import load
from tests.support import scripted
from tests.support.formats import published
from tests.support.tokenizers import TEMPLATE

WORDS = ["<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call|>", "<think>", "</think>"]
LISTING = "{% if tools %}<|system|>{{ tools | tojson }}TOLD<|end|>{% endif %}" + TEMPLATE
BY_EXAMPLE = LISTING.replace("TOLD", 'Write <call>\n{"name": <name>, "arguments": <json>}\n</call>')
ADVICE = "To use a tool, write <|call|> followed by a JSON list."
BY_WORDS = LISTING.replace("TOLD", f"{{{{ '{ADVICE}' if messages[0].role != 'system' }}}}")
TOOL = Tool("weather", "Of a city.", json.dumps({"type": "object"}), is_strict=False)
CALLS = [ToolCall(id_, "weather", json.dumps({"city": "Köln", "days": 2})) for id_ in "ab"]
ASKED = Chat([Message.of("user", "Well?")], [Message.of("system", "Be brief.")], [TOOL])


def after_calls(chat, *before):
    results = [Message("tool", [Text("Cold")], call_id=call.id) for call in CALLS]
    return replace(
        chat, messages=[*chat.messages, Message("assistant", [*before, *CALLS]), *results]
    )


@pytest.mark.parametrize(
    ("source", "opening"),
    [
        (BY_EXAMPLE, '<call>\n{"name": "weather", "arguments": {"city"'),
        (BY_WORDS, '<|call|>[{"name": "weather", "arguments": {"city"'),
        (published("lfm2"), '<|tool_call_start|>[weather(city="Köln", days=2), weather('),
        (published("phi4_mini"), '<|tool_call|>[{"name": "weather", "arguments": {"city"'),
    ],
    ids=["example", "words", "lfm2", "phi4-mini"],
)
def test_past_calls_are_written_as_the_model_writes_them(tmp_path, source, opening):
    _, template = load(tmp_path, source, WORDS)
    prompt = template.render(after_calls(ASKED))
    assert "Of a city." in prompt
    assert prompt.count("Cold") == 2
    written = opening + prompt.partition(opening)[2]
    parser = CallParser(template.call_syntax, {"weather": {}}, may_follow_text=True)
    _, pieces = parser.feed(written)
    assert [json.loads(each.arguments) for each in pieces] == [{"city": "Köln", "days": 2}] * 2


def test_advice_that_a_system_prompt_would_replace_is_kept(tmp_path):
    _, template = load(tmp_path, BY_WORDS)
    prompts = [
        template.render(chat)
        for chat in (ASKED, replace(ASKED, system=[]), replace(ASKED, tools=[]))
    ]
    assert [each.count(ADVICE) for each in prompts] == [1, 1, 0]


def test_a_system_message_after_a_result_leaves_the_turns_thoughts_in_place(tmp_path):
    _, template = load(tmp_path, published("qwen3_5_think"), WORDS)
    chat = after_calls(ASKED, Reasoning("Two cities."))
    prompt = template.render(
        replace(chat, messages=[*chat.messages, Message.of("system", "Hurry.")])
    )
    assert prompt.startswith(template.render(ASKED) + "Two cities.")
    assert "Hurry." in prompt


def test_ids_and_found_tools_do_not_change_what_came_before(tmp_path):
    _, template = load(tmp_path, published("mistral_medium_3_5"), WORDS)
    chat = after_calls(ASKED)
    call = replace(CALLS[0], id="other")
    renamed = [
        chat.messages[0],
        Message("assistant", [call, CALLS[1]]),
        replace(chat.messages[2], call_id="other"),
        chat.messages[3],
    ]
    found = replace(TOOL, name="time", is_found=True)
    assert template.render(replace(chat, messages=renamed, tools=[TOOL, found])) == template.render(
        chat
    )


def test_an_agents_many_tools_stay_at_the_start_of_a_plain_prompt(tmp_path):
    _, template = load(tmp_path, TEMPLATE)
    for tool, is_kept in ((TOOL, False), (replace(TOOL, description="Long. " * 2000), True)):
        first = replace(ASKED, tools=[tool], opens_reply=False)
        more = [Message.of("assistant", "So."), Message.of("user", "And?")]
        second = replace(first, messages=first.messages + more)
        assert template.render(second).startswith(template.render(first)) == is_kept


def test_a_marker_that_is_spelled_without_its_bars_begins_a_call_too(serve, tmp_path):
    model = scripted.write_model(tmp_path, chat_template=BY_WORDS)
    server = serve("--model", model, scripted=True)
    tools = [{"type": "function", "function": {"name": "f"}}]
    for marker in ("<|call|>", "<call>"):
        reply = server.chat(f'So <c {marker}[{{"name": "f", "arguments": {{}}}}]', tools=tools)
        message = reply.json()["choices"][0]["message"]
        assert (message["content"], message["tool_calls"][0]["function"]["name"]) == ("So <c ", "f")


def test_a_model_that_is_shown_an_example_gets_triage_only_when_it_would_think(serve, tmp_path):
    template = BY_EXAMPLE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    model = scripted.write_model(tmp_path, thinks=True, context=2048, chat_template=template)
    server = serve("--model", model, scripted=True)
    tools = [{"type": "function", "function": {"name": "f"}}]

    def first_prompt(**fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, **fields}
        return server.http.post("/apply-template", json=body).json()["prompt"]

    assert '"chat"' not in first_prompt(reasoning_effort="none")
    assert '"chat"' in first_prompt()
    assert first_prompt().endswith("</think>")
    message = server.chat("<t>Hm</t>Hello", tools=tools).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm", "Hello")
