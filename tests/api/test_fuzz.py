import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fuzz_checks import is_the_servers_fault
from tests.support.mutations import mutants
from tests.support.server import ROOT


@pytest.mark.slow
def test_no_request_made_from_the_openapi_document_gets_a_5xx(replica, tmp_path):
    server = replica()
    options = "--checks not_the_servers_fault --phases coverage,fuzzing --max-examples 25 --seed 1"
    options += " --generation-database none"  # for which it would rank every example
    options += " --exclude-path /debug/profile"  # which takes as many seconds as it is asked to
    hooks = {"SCHEMATHESIS_HOOKS": "tests.support.fuzz_hooks", "PYTHONPATH": str(ROOT)}
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    done = subprocess.run(
        [*command, *options.split()],
        cwd=tmp_path,
        env=os.environ | hooks,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 500
    assert server.metric("requests_total", outcome="completed") > 20
    no_summary = server.log.count('"error_code":"compaction_failed"')  # the model's failure
    assert server.metric("requests_total", outcome="failed") == no_summary
    assert "Traceback" not in server.log


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 9}}}
FUNCTION = {"name": "f", "description": "F", "parameters": SCHEMA, "strict": True}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
COMMON = {
    "seed": 1,
    "temperature": 0.5,
    "top_k": 3,
    "stop": ["x"],
    "logit_bias": {"9": 1},
    "priority": 1,
    "early_stop": {"sentences": 2, "regex": "z+", "deadline_ms": 60_000},
    "stream": False,
}
CHAT = COMMON | {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "S"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
        {"role": "user", "content": "hi", "name": "u"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]},
    },
    "prediction": {"type": "content", "content": "hi"},
    "conversation": {"id": "fuzz"},
    "logprobs": True,
    "max_tokens": 2,
}
ITEMS = [
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
    {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
]
RESPONSE = {
    "input": ITEMS,
    "instructions": "S",
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": {"type": "function", "name": "f"},
    "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
    "metadata": {"a": "b"},
    "max_output_tokens": 2,
    "stream": True,
}
BODIES = {
    "chat/completions": CHAT,
    "prefill": CHAT,
    "completions": COMMON | {"prompt": [[9, 9], [10]], "n": 2, "echo": True, "max_tokens": 2},
    "responses": RESPONSE,
    "conversations": {"items": ITEMS, "metadata": {"a": "b"}},
}
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 160))


@pytest.mark.parametrize("path", BODIES)
def test_no_mutation_of_a_sound_body_is_the_servers_fault(scripted_server, path):
    http = scripted_server.http
    assert http.post(f"/v1/{path}", json=BODIES[path]).is_success
    statuses = set()
    for body in mutants(BODIES[path], ROUNDS):
        response = http.post(f"/v1/{path}", content=body)
        is_fault = is_the_servers_fault(body, response.status_code, response.content)
        assert not is_fault, (body, response.text)
        assert "Internal error" not in response.text, body
        statuses.add(response.status_code)
    assert statuses >= {200, 400}
    assert "Traceback" not in scripted_server.log
