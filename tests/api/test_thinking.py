"""The scripted model thinks where its script has <t> and </t>."""

import pytest

from tests.support import scripted
from tests.support.server import UNCACHED, events, named_events, text, user

# As Qwen3: thoughts are kept only after the last question, and can be turned off. With `opens`, as
# DeepSeek-R1: the prompt opens the thought.
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content and (keep or loop.last) %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|reply|>"
    "{% if opens %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
SCRIPT = "<t>\nHm. So\n</t>\n\nYes. No."
OPENS = {"chat_template_kwargs": {"opens": True}}
JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("thinking")
    options = {"thinks": True, "chat_template": TEMPLATE, "runner": "cpu"}
    with scripted.serve(folder, cache_dir, **options) as server:
        yield server


def answer(server, script, **fields):
    """The thought and the text, which must be the same whole, streamed and from the cache."""
    whole, cached = (server.chat(script, **fields) for _ in range(2))
    assert whole.status_code == 200, whole.text
    assert cached.headers["x-cache"] == "HIT"
    assert all(cached.json()[key] == whole.json()[key] for key in ("choices", "usage"))
    chunks, _ = events(server.chat(script, UNCACHED, stream=True, **fields))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    keys = ("reasoning_content", "content")
    streamed = tuple("".join(delta.get(key, "") for delta in deltas) for key in keys)
    message = whole.json()["choices"][0]["message"]
    assert streamed == tuple(message.get(key) or "" for key in keys)
    return streamed


def test_a_thought_is_split_from_the_answer_and_counted(server):
    assert answer(server, SCRIPT) == ("Hm. So", "Yes. No.")
    assert answer(server, SCRIPT, **OPENS) == ("Hm. So", "Yes. No.")
    assert answer(server, " <think>a </thin b</think>c") == ("a </thin b", "c")  # spelled out
    assert answer(server, "<t>a</t>\n\n  pass") == ("a", "  pass")
    assert answer(server, "<thin air <think>") == ("", "<thin air <think>")
    assert answer(server, SCRIPT, max_tokens=4) == ("Hm", "")
    reply = server.chat(SCRIPT, logprobs=True).json()
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 12
    assert "".join(e["token"] for e in reply["choices"][0]["logprobs"]["content"]) == "Yes. No."


def test_stop_rules_and_grammars_apply_to_the_answer_alone(server):
    assert answer(server, SCRIPT, stop=["So", "No"]) == ("Hm. So", "Yes. ")
    assert answer(server, SCRIPT, early_stop={"sentences": 1}) == ("Hm. So", "Yes.")
    for fields in (JSON, JSON | OPENS):
        assert answer(server, '<t>no {</t>\n\n{"a": 1}', **fields) == ("no {", '{"a": 1}')
    assert answer(server, '{"a": 1}', **JSON) == ("", '{"a": 1}')

    call = '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>'
    tools = [{"function": {"name": "f"}}]
    script = f"<t>A <tool_call>?</t>\n\n{call}"
    for choice in ("auto", "required"):
        message = server.chat(script, tools=tools, tool_choice=choice).json()["choices"][0][
            "message"
        ]
        assert (message["reasoning_content"], len(message["tool_calls"])) == ("A <tool_call>?", 1)


def test_a_budget_closes_the_thought_and_the_answer_follows(server):
    budget = {"early_stop": {"reasoning_tokens": 3}}
    assert answer(server, "<t>abcdefgAnswer", **budget) == ("abc", "Answer")  # 4 tokens close it
    assert answer(server, "<t>ab🦉defgAnswer", **budget) == ("ab🦉", "Answer")
    assert answer(server, '<t>abcdefg{"a": 1}', **budget, **JSON, **OPENS) == ("abc", '{"a": 1}')
    assert answer(server, "<t>a</t>Short", **budget) == ("a", "Short")


def test_effort_turns_thinking_off_or_sets_a_budget(server):
    assert answer(server, "..Plain", reasoning_effort="none") == ("", "Plain")
    assert answer(server, "<t>abcdAnswer", reasoning_effort="none", **OPENS) == ("", "Answer")
    thought, _ = answer(server, "<t>" + "x" * 300, reasoning_effort="minimal")
    assert len(thought) == 256


def test_effort_is_accepted_by_a_model_that_does_not_think(scripted_server):
    assert answer(scripted_server, "<think>a</think>", reasoning_effort="high") == (
        "",
        "<think>a</think>",
    )


def test_a_deadline_closes_the_thought_in_time_and_the_reply_is_not_cached(tmp_path, cache_dir):
    options = {"thinks": True, "chat_template": TEMPLATE, "step_seconds": 0.02}
    with scripted.serve(tmp_path, cache_dir, **options) as server:
        server.chat("warm")
        for _ in range(2):
            reply = server.chat("<t>" + "x" * 400, stop="x", early_stop={"deadline_ms": 4000})
            (choice,) = reply.json()["choices"]
            assert choice["message"]["reasoning_content"].startswith("x")
            assert (choice["stop_reason"], reply.headers["x-cache"]) == ("stop_sequence", "MISS")


def test_thoughts_go_back_to_the_template_resent_or_stored(server):
    def recite(messages, **fields):
        return answer(server, "", messages=[*messages, *user("<recite>")], **fields)[1]

    keep = {"chat_template_kwargs": {"keep": True}}
    said = server.chat("<t>Hm</t>Yes", conversation="c").json()["choices"][0]["message"]
    kept = "<think>\nHm\n</think>\n\nYes|"
    assert recite([*user("Q"), said], **keep) == f"Q|{kept}"
    assert recite([*user("Q"), said]) == "Q|Yes|"
    assert (
        recite([*user("Q"), {"role": "assistant", "content": "<think>Hm</think>Yes"}]) == "Q|Yes|"
    )
    server.sdk.conversations.items.delete(
        server.sdk.conversations.items.list("c", order="asc").data[0].id, conversation_id="c"
    )
    stored = server.chat("<recite>", conversation="c", **keep).json()["choices"][0]["message"]
    assert (stored["reasoning_content"], stored["content"]) == ("Hm", "Yes|")


def test_responses_have_a_reasoning_item_and_take_it_back(server):
    body = {"input": SCRIPT, "stream": True, "reasoning": {"effort": "low", "summary": "auto"}}
    found = named_events(server.http.post("/v1/responses", json=body))
    response = found[-1]["response"]
    thought, message = response["output"]
    assert [e["item"] for e in found if e["type"].endswith("item.done")] == [thought, message]
    deltas = [e["delta"] for e in found if e["type"] == "response.reasoning_text.delta"]
    assert "".join(deltas) == thought["content"][0]["text"] == "Hm. So"
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 12
    assert server.http.get(f"/v1/responses/{response['id']}").json() == response

    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"}
    for items, kept in (
        ([thought, message], "<think>\nHm. So\n</think>\n\n"),
        (
            [{"type": "item_reference", "id": thought["id"]}, message],
            "<think>\nHm. So\n</think>\n\n",
        ),
        ([foreign, message], ""),
    ):
        more = server.sdk.responses.create(
            model="",
            input=[*user("Q"), *items, *user("<recite>")],
            extra_body={"chat_template_kwargs": {"keep": True}},
        )
        assert more.output_text == f"Q|{kept}Yes. No.|"


@pytest.mark.parametrize(
    ("prefix", "rest", "thought"),
    [
        ("<think>\nab", " c</t>Yes", "ab c"),
        ("<think>ab", "</t>Yes", "ab"),
        ("<think>", "c</t>Yes", "c"),
    ],
)
def test_a_continued_thought_is_stored_as_a_thought(server, prefix, rest, thought):
    script = "." * (2 + len(prefix.removeprefix("<think>").strip())) + rest  # the prefix counts
    messages = [*user(script), {"role": "assistant", "content": prefix}]
    for result in ("MISS", "HIT"):
        name = f"{result}-{len(prefix)}"
        reply = server.chat("", messages=messages, conversation=name, continue_final_message=True)
        assert (text(reply), reply.headers["x-cache"]) == ("Yes", result)
        items = server.http.get(f"/v1/conversations/{name}/items?order=asc").json()["data"]
        assert [each["type"] for each in items[1:-1]] == ["reasoning"] * (len(items) - 2)
        assert "".join(each["content"][0]["text"] for each in items[1:-1]) == thought
        assert text(server.chat("<recite>", UNCACHED, conversation=name)).endswith("|Yes|")


def test_a_marker_stays_text_for_a_model_that_does_not_think(scripted_server):
    messages = [*user("hi"), {"role": "assistant", "content": "<think>a"}]
    fields = {"conversation": "marker", "continue_final_message": True}
    scripted_server.chat("", messages=messages, **fields).raise_for_status()
    items = scripted_server.http.get("/v1/conversations/marker/items?order=asc").json()["data"]
    assert (items[1]["type"], items[1]["content"][0]["text"]) == ("message", "<think>a")
