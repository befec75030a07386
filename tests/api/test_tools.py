"""The scripted model writes calls by repeating them, in whatever syntax its template has."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from briskgate.gateway.prompt.structure.fallback import AFTER_RESULTS
from tests.support import scripted
from tests.support.server import UNCACHED, Server, bearer, events, named_events, text, user
from tests.support.tool_templates import BARE, LISTED, MARKED_UP, PYTHONIC, TAGGED

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": "get", "parameters": CITY}, {"name": "get_time"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
OSLO = '{"city": "Oslo }\\" 🦉"}'
ONE = f'<tool_call>[{{"name": "get", "arguments": {OSLO}}}]</tool_call>'
TWO = ONE.replace("]</", ', {"name": "get_time", "arguments": {}}]</')
NOW = f"\n\n{AFTER_RESULTS}"
BOTH = [("get", OSLO), ("get_time", "{}")]


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("tools")
    flags = ("--model", scripted.write_model(folder, context=4096), "--no-tool-triage")
    with Server(folder / "server", cache_dir, *flags, scripted=True) as server:
        yield server.wait_until_ready()


def summary(choice):
    calls = [
        (c["function"]["name"], c["function"]["arguments"])
        for c in choice["message"].get("tool_calls") or []
    ]
    return choice["message"]["content"] or None, calls, choice["finish_reason"]


def answer(server, script, **fields):
    """Checks that the streamed reply adds up to the whole one."""
    fields = {"tools": TOOLS} | fields
    whole = server.chat(script, UNCACHED, **fields)
    assert whole.status_code == 200, whole.text
    state = ChatCompletionStreamState()
    for chunk in events(server.chat(script, UNCACHED, stream=True, **fields))[0]:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    streamed = state.current_completion_snapshot.choices[0].model_dump()
    assert summary(streamed) == summary(whole.json()["choices"][0])
    return summary(streamed)


def test_auto_gives_text_or_calls_or_both(server):
    assert answer(server, "a <tool b <") == ("a <tool b <", [], "stop")
    assert answer(server, ONE) == (None, BOTH[:1], "tool_calls")
    assert answer(server, f"Looking. {TWO}") == ("Looking. ", BOTH, "tool_calls")
    assert answer(server, TWO, parallel_tool_calls=False) == (None, BOTH[:1], "tool_calls")
    assert answer(server, ONE, tool_choice="none") == (ONE, [], "stop")
    assert answer(server, ONE, max_tokens=46) == (None, [("get", '{"city')], "length")


def test_triage_makes_the_reply_calls_or_prose_from_a_prompt_with_no_tools(serve, tmp_path):
    server = serve("--model", scripted.write_model(tmp_path, context=4096), scripted=True)
    assert answer(server, TWO) == (None, BOTH, "tool_calls")
    unwilling = (
        "Sorry, I cannot call: get. No."  # where a call would have its name, it has a tool's
    )
    assert answer(server, unwilling, max_tokens=45)[1][0][0] == "get"
    assert answer(server, "Hello. <tool_call>") == ("Hello. <tool_call>", [], "stop")

    recited = server.chat("", messages=[*user("one"), *user("<recite>")], tools=TOOLS)
    assert text(recited) == "one|"
    assert recited.json()["usage"]["prompt_tokens"] > 500
    own = [{"type": "function", "function": {"name": "chat"}}]
    called = '<tool_call>[{"name": "chat", "arguments": {}}]</tool_call>'
    assert answer(server, called, tools=own)[1] == [("chat", "{}")]
    assert server.is_idle()


def test_text_rules_do_not_reach_into_a_call(server):
    rules = {"stop": "Oslo", "early_stop": {"regex": "city", "sentences": 1}}
    assert answer(server, f"Wait. {ONE}", **rules) == ("Wait. ", BOTH[:1], "tool_calls")
    assert answer(server, f"Oslo? {ONE}", **rules) == (None, [], "stop")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "get_time"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
    ],
)
def test_a_named_call_is_made_whatever_the_model_wants(server, choice):
    once = {"parallel_tool_calls": False} if choice["type"] == "allowed_tools" else {}
    assert answer(server, "No.", tool_choice=choice, **once) == (None, BOTH[1:], "tool_calls")
    assert answer(server, "No.", tool_choice=choice, max_tokens=3) == (None, [], "length")


def test_a_call_that_the_model_begins_badly_is_still_well_formed(server):
    only_one = {"tools": TOOLS[1:], "parallel_tool_calls": False}
    assert answer(server, "<tool_call>nonsense", **only_one) == (None, BOTH[1:], "tool_calls")


def test_with_a_format_too_the_reply_is_json_or_calls(server):
    form, quoting = {"response_format": {"type": "json_object"}}, '{"a": "<tool_call>"}'
    assert answer(server, quoting, **form) == (quoting, [], "stop")
    assert answer(server, TWO, **form) == (None, BOTH, "tool_calls")


def test_a_hit_has_the_same_calls_under_ids_of_its_own(server):
    fields = {"tools": TOOLS, "n": 2, "logprobs": True}
    events(server.chat(TWO, stream=True, **fields))
    hits = [server.chat(TWO, **fields) for _ in range(2)]
    assert [hit.headers["x-cache"] for hit in hits] == ["HIT", "HIT"]
    choices = [choice for hit in hits for choice in hit.json()["choices"]]
    assert list(map(summary, choices)) == [(None, BOTH, "tool_calls")] * 4
    assert len({call["id"] for choice in choices for call in choice["message"]["tool_calls"]}) == 8


def test_calls_and_results_reach_the_model_alike_resent_or_stored(server):
    called = server.chat(f"So {TWO}", tools=TOOLS, conversation="c").json()["choices"][0]["message"]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"r{n}<|end|>"}
        for n, call in enumerate(called["tool_calls"])
    ]
    resent = server.chat("", messages=[*user(f"So {TWO}"), called, *results, *user("<recite>")])
    stored = server.chat("", messages=[*results, *user("<recite>")], conversation="c")
    arguments = called["tool_calls"][0]["function"]["arguments"]
    first = f"Your call get({arguments}) returned: r0<|end|>"
    second = "Your call get_time({}) returned: r1<|end|>"
    assert text(resent) == text(stored) == f"So {TWO}|So |{first}\n{second}{NOW}|"
    kinds = [item.type for item in server.sdk.conversations.items.list("c", order="asc")]
    assert kinds[1:6] == ["message", *["function_call"] * 2, *["function_call_output"] * 2]


def test_old_turns_are_dropped_with_their_results(server):
    call = {"id": "1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
    used = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "x" * 3500},
    ]
    reply = server.chat("", messages=[*user("old"), *used, *user("new"), *user("<recite>")])
    assert (text(reply), reply.headers["x-dropped-turns"]) == ("new|", "1")


def test_responses_stream_calls_and_take_their_results(server):
    body = {"input": f"So {TWO}", "tools": FLAT_TOOLS, "stream": True}
    found = named_events(server.http.post("/v1/responses", json=body))
    response = found[-1]["response"]
    assert [e["item"] for e in found if e["type"] == "response.output_item.done"] == response[
        "output"
    ]
    message, *calls = response["output"]
    assert [(call["name"], call["arguments"]) for call in calls] == BOTH
    for index, whole in enumerate([message["content"][0]["text"], OSLO, "{}"]):
        assert "".join(e.get("delta", "") for e in found if e.get("output_index") == index) == whole
    assert server.http.get(f"/v1/responses/{response['id']}").json() == response

    result = {"type": "function_call_output", "call_id": calls[0]["call_id"], "output": "cold"}
    for history, previous in (
        ([], response["id"]),
        ([*user(body["input"]), message, *calls], None),
    ):
        more = server.sdk.responses.create(
            model="", input=[*history, result, *user("<recite>")], previous_response_id=previous
        )
        assert more.output_text == f"So {TWO}|So {TWO}|The tool get returned: cold{NOW}|"

    with server.sdk.responses.stream(model="", input=ONE, tools=FLAT_TOOLS) as stream:
        assert [item.type for item in stream.get_final_response().output] == ["function_call"]


@pytest.mark.parametrize(
    ("template", "script", "calls"),
    [
        (TAGGED, f'<recite>\n{{"name": "get", "arguments": {OSLO}}}\n</call>', BOTH[:1]),
        (BARE, f'{{"name": "get", "parameters": {OSLO}}}', BOTH[:1]),
        (LISTED, None, BOTH[1:]),
        (
            MARKED_UP,
            '<recite>\n<function=get>\n<parameter=city>\nOslo }" 🦉\n</parameter>\n'
            "</function>\n</call>",
            BOTH[:1],
        ),
        (PYTHONIC, """<recite>[get(city='Oslo }" 🦉'), get_time()]</call>""", BOTH),
    ],
)
def test_a_templates_own_syntax_is_used(tmp_path, cache_dir, template, script, calls):
    template = template.replace("<call>", "<recite>")  # an added token of the scripted model
    with scripted.serve(tmp_path, cache_dir, context=4096, chat_template=template) as server:
        if script:
            assert answer(server, f" {script}")[1:] == (calls, "tool_calls")
        quoted = f'Say {{"name": "get", "parameters": {OSLO}}}'
        assert answer(server, quoted) == (quoted, [], "stop")
        required = answer(server, "No.", tool_choice={"type": "function", "name": "get_time"})
        assert required == (None, BOTH[1:], "tool_calls")
        assert "plain format" not in server.log


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": ["get"]}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
    ],
)
def test_refusals_name_the_field(server, fields, param):
    response = server.chat("a", **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(server):
    properties = {
        "ids": {"uniqueItems": True, "items": {"pattern": "(?!a)"}},
        "code": {"type": "string", "pattern": "^x$"},
    }
    function = {"name": "f", "parameters": {"properties": properties, "required": ["code"]}}
    tools = [{"type": "function", "function": function}]
    assert text(server.chat("hi", tools=tools)) == "hi"
    script = '<tool_call>[{"name": "f", "arguments": {"code": "y"}}]</tool_call>'
    required = answer(server, script, tools=tools, tool_choice="required")
    assert required[1] == [("f", '{"code": "x"}')]
    function["strict"] = True
    error = server.chat("hi", tools=tools).json()["error"]
    assert (error["param"], "uniqueItems" in error["message"]) == ("tools[0]", True)


def test_history_may_have_empty_arguments_and_ids_of_any_form(tmp_path, cache_dir):
    check = "{% for m in messages if m.tool_call_id and m.tool_call_id | length != 9 %}"
    template = check + "{{ raise_exception('Nine letters or digits') }}{% endfor %}" + MARKED_UP
    calls = [
        {"id": f"toolu_{n}/long-id", "function": {"name": "get_time", "arguments": arguments}}
        for n, arguments in enumerate(["", '{"cut": "sho'])
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "r"} for call in calls]
    messages = [*user("u"), {"role": "assistant", "tool_calls": calls}, *results, *user("<recite>")]
    with scripted.serve(tmp_path, cache_dir, chat_template=template) as server:
        recited = text(server.chat("", messages=messages))
    assert "<function=get_time>\n</function>" in recited
    assert '{"cut": "sho' in recited


CLIENT_TOOLS = [
    {"type": "web_search", "search_context_size": "low"},
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"},
    },
    {"type": "namespace", "name": "crm", "description": "", "tools": FLAT_TOOLS[:1]},
    {"type": "local_shell"},
    {"type": "code_interpreter", "container": {"type": "auto"}},
]


def test_responses_offer_the_tools_that_the_client_runs_and_name_the_others(server):
    calls = [
        {"name": "patch", "arguments": {"input": '*** "a"\n'}},
        {"name": "crm__get", "arguments": {"city": "Oslo"}},
        {"name": "local_shell", "arguments": {"command": ["ls"]}},
    ]
    script = f"<tool_call>{json.dumps(calls)}</tool_call>"
    body = {"input": script, "tools": CLIENT_TOOLS, "stream": True}
    streamed = server.http.post("/v1/responses", json=body)
    assert streamed.headers["x-ignored-tools"] == "web_search, code_interpreter"
    found = named_events(streamed)
    response = found[-1]["response"]
    custom, function, shell = response["output"]
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "patch",
        '*** "a"\n',
    )
    assert [e["delta"] for e in found if "input.delta" in e["type"]] == [custom["input"]]
    assert (function["namespace"], function["name"]) == ("crm", "get")
    assert (shell["type"], shell["action"]["command"]) == ("local_shell_call", ["ls"])
    assert server.http.get(f"/v1/responses/{response['id']}").json() == response

    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "done"}
    referred = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
    for history in (response["output"], referred):
        more = server.sdk.responses.create(model="", input=[*history, result, *user("<recite>")])
        recited = more.output_text.replace('"type": "exec", ', "").replace(', "env": {}', "")
        assert recited == f"{script}|The tool patch returned: done{NOW}|"


def test_a_hosted_tool_that_is_demanded_is_refused(server):
    def ask(choice, tools=CLIENT_TOOLS):
        body = {"input": "No.", "tools": tools, "tool_choice": choice, "max_output_tokens": 45}
        return server.http.post("/v1/responses", json=body).json()

    assert "only OpenAI" in ask({"type": "web_search"})["error"]["message"]
    assert ask("required", CLIENT_TOOLS[:1])["error"]["param"] == "tool_choice"
    assert ask({"type": "custom", "name": "patch"})["output"][0]["type"] == "custom_tool_call"


def test_a_reference_is_only_to_the_tenants_own_items(replica):
    server = replica("--api-key", "a:key-of-a", "--api-key", "b:key-of-b")

    def ask(key, input_):
        return server.http.post("/v1/responses", json={"input": input_}, headers=bearer(key))

    input_ = [{"id": ask("key-of-a", "secret").json()["output"][0]["id"]}, *user("<recite>")]
    assert ask("key-of-a", input_).json()["output"][0]["content"][0]["text"] == "secret|"
    assert ask("key-of-b", input_).json()["error"]["code"] == "item_not_found"
