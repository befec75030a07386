"""The fields and habits of clients that were written for other servers."""

import json

import pytest

from tests.support import scripted
from tests.support.server import CHAT, text, user

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_json": SCHEMA}, '{"a": 1}'),
        ({"guided_json": json.dumps(SCHEMA)}, '{"a": 1}'),
        ({"json_schema": SCHEMA}, '{"a": 1}'),
        ({"structured_outputs": {"json": SCHEMA}}, '{"a": 1}'),
        ({"guided_regex": r"n[a-z]/\d"}, "no/0"),
        ({"structured_outputs": {"regex": "^n.$"}}, "no"),
        ({"guided_choice": ["yes", 'not "so"']}, 'not "so"'),
        ({"structured_outputs": {"choice": ["yes", "none"]}}, "none"),
        ({"grammar": 'root ::= "n" vowel\nvowel ::= [ao]'}, "no"),
        ({"guided_grammar": 'start: "n" VOWEL\nVOWEL: /[ao]/'}, "no"),
        ({"grammar": 'root ::= start\nstart ::= "start"'}, "start"),
        ({"structured_outputs": {"grammar": 'root ::= "maybe"'}}, "maybe"),
        ({"grammar": "", "guided_json": None}, "no way"),
    ],
)
def test_guided_fields_are_enforced(scripted_server, fields, expected):
    assert text(scripted_server.chat("no way", **fields)) == expected
    completed = scripted_server.complete(scripted.prompt("no way"), **fields)
    assert completed.json()["choices"][0]["text"] == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "(?=a)"}, "guided_regex"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"guided_grammar": "start: }"}, "guided_grammar"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "guided_choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"max_tokens": -2}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_named(scripted_server, fields, param):
    response = scripted_server.chat("a", **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_minus_one_is_no_limit(scripted_server):
    script = "x" * 40
    assert text(scripted_server.chat(script, max_tokens=-1)) == script
    completed = scripted_server.complete(scripted.prompt(script), max_tokens=-1)
    assert completed.json()["choices"][0]["text"] == script


def test_an_event_is_one_line_for_any_reader(scripted_server):
    script = "a\u2028b\u2029c\x85d\x0b\x0c\x1c\r"
    for path, body in ((CHAT, {"messages": user(script)}), ("/v1/responses", {"input": script})):
        with scripted_server.http.stream("POST", path, json=body | {"stream": True}) as response:
            lines = [line for line in response.iter_lines() if line.startswith("data: {")]
        found = [json.loads(line[6:]) for line in lines]
        deltas = [
            e["choices"][0]["delta"].get("content") if path == CHAT else e.get("delta")
            for e in found
        ]
        assert "".join(filter(None, deltas)) == script


def test_a_last_message_is_continued_and_stored_as_one(serve, tmp_path):
    template = tmp_path / "turns.jinja"
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '<|end|>' if not loop.last }}"
    )
    source = source.replace("m.role", "'reply' if loop.last and m.role == 'assistant' else m.role")
    source += "{% endfor %}\n{% if add_generation_prompt %}\n<|end|><|reply|>{% endif %}\n"
    template.write_text(source, encoding="utf-8-sig", newline="\r\n")
    server = serve(
        "--model", scripted.write_model(tmp_path), "--chat-template", template, scripted=True
    )

    messages = [*user("one two"), {"role": "assistant", "content": "ONE "}]
    fields = {"continue_final_message": True, "conversation": "c"}
    assert text(server.chat("", messages=messages, **fields)) == "two"
    assert text(server.chat("<recite>", conversation="c")) == "one two|ONE two|"
    response = server.sdk.responses.create(
        model="", input=messages, extra_body={"continue_final_message": True}
    )
    assert response.output_text == "two"
    assert text(server.chat("", messages=messages, add_generation_prompt=False)) == "two"
    held = server.chat("", messages=messages, continue_final_message=True, guided_regex="a")
    assert (held.status_code, held.json()["error"]["param"]) == (400, "continue_final_message")


def test_a_models_defaults_lie_under_the_requests(serve_scripted):
    template = "<|user|>{{ word }}<|end|><|reply|>"
    server = serve_scripted(
        *("--chat-template", template, "--chat-template-kwargs", '{"word": "aab"}'),
        *("--sampling", '{"temperature": 0.3}', "--max-context", 1024),
    )
    sampled = server.chat("")
    assert (text(sampled), sampled.headers["x-cache"]) == ("aab", "BYPASS")
    greedy = server.chat("", temperature=0, chat_template_kwargs={"word": "<|end|>"})
    assert (text(greedy), greedy.headers["x-cache"]) == ("<|end|>", "MISS")


def test_models_state_their_context(scripted_server):
    assert scripted_server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1024
