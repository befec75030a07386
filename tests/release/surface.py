"""What programs can rely on, as lines of text. One that goes needs a step in the changelog."""

import contextlib
import inspect
import io
import json
import pkgutil
import re
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

from briskgate import errors
from briskgate.cli import main
from briskgate.settings import ModelEntry, Settings, UpstreamEntry
from tests.support.fake_upstream import chunk
from tests.support.server import CHAT, COMPLETIONS, bearer, user

TOOL = {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}
CALL = '<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>'
PUBLIC_NAMES = [
    "briskgate.cli:main",
    "briskgate.configuration:configure",
    "briskgate.gateway.assembly:build_gateway",
    "briskgate.api.app:create_app",
    "briskgate.api.server:Server",
    "briskgate.api.server:listen",
    "briskgate.errors:first_line",
    "briskgate.errors:RequestError",
]

SCRIPT_DECIDES = {"tool_triage": False}
FRAMING = {"content-length", "transfer-encoding"}  # which HTTP clients handle by themselves


def start_server(serve, folder, model, upstream, redis_url):
    """With every feature on that adds a header, a metric or a part of /status."""
    upstream.rule = lambda _: (200, {}, [chunk(reasoning_content="Hm."), chunk("Hi.", "stop")])
    config = {
        "admin_key": "k",
        "requests_per_minute": 1000,
        "tokens_per_minute": 10**6,
        "redis_url": redis_url,
        "models": [
            {"model": str(model), "name": "local", **SCRIPT_DECIDES},
            {"model": "remote", "upstreams": [upstream.url]},
        ],
    }
    (folder / "surface.yaml").write_text(json.dumps(config))
    return serve("--config", folder / "surface.yaml", scripted=True)


def http_lines(server):
    server.http.headers.update(bearer("k"))
    lines = set(_request_lines(server.http.get("/openapi.json").json()))
    for name, response in _exchanges(server.http):
        lines.add(f"{name}: status {response.status_code}")
        lines |= {f"{name}: header {header}" for header in response.headers.keys() - FRAMING}
        for body in _bodies(response):
            lines |= {f"{name}: field {path}" for path in _field_paths(body)}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            labels = ",".join(sorted(sample.labels))
            if not sample.name.startswith("briskgate_process_"):  # these depend on the system
                lines.add(f"metric {sample.name}{{{labels}}} {family.type}")
    return lines


def command_lines():
    lines = set()
    for command in re.findall(r"^    (\w+)", _help(), re.MULTILINE):
        text = _help(command)
        usage = text.partition("\n\n")[0]
        lines |= {f"flag {command} {flag}" for flag in re.findall(r"--[a-z][\w-]*", usage)}
        lines |= {f"variable {name}" for name in re.findall(r"BRISKGATE_[A-Z_]+", text)}
    prefix = Settings.model_config["env_prefix"]
    return lines | {f"variable {prefix}{name.upper()}" for name in Settings.model_fields}


def python_lines():
    lines = {
        f"setting {schema.__name__}.{name}"
        for schema in (Settings, ModelEntry, UpstreamEntry)
        for name in schema.model_fields
    }
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        lines |= {f"error {name} is a {base.__name__}" for base in kind.__mro__[1:-2]}
    return lines


def signatures():
    """For each public name, a call with all that it takes, and one with only what it needs."""
    found = {}
    for name in PUBLIC_NAMES:
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        found[name] = {
            "positional": [each.name for each in parameters if each.kind != each.KEYWORD_ONLY],
            "all": [each.name for each in parameters],
            "required": [each.name for each in parameters if each.default is each.empty],
        }
    return found


def _help(*command):
    with (
        patch("sys.argv", ["briskgate", *command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        main()
    return printed.getvalue()


def _request_lines(openapi):
    def paths(schema, prefix):
        if reference := schema.get("$ref"):
            schema = openapi["components"]["schemas"][reference.rpartition("/")[2]]
        for value in [schema["const"]] if "const" in schema else schema.get("enum", []):
            yield f"{prefix} = {value}"
        for option in schema.get("anyOf", []):
            yield from paths(option, prefix)
        if "items" in schema:
            yield from paths(schema["items"], f"{prefix}[]")
        for name, each in schema.get("properties", {}).items():
            yield f"{prefix}.{name}"
            yield from paths(each, f"{prefix}.{name}")

    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            for parameter in operation.get("parameters", []):
                yield f"{route} {parameter['in']}.{parameter['name']}"
            for form in operation.get("requestBody", {}).get("content", {}).values():
                yield from paths(form["schema"], f"{route} body")


def _exchanges(http):
    """A name and a response, for each kind of reply."""
    with_usage = {"model": "local", "stream_options": {"include_usage": True}}
    chat = with_usage | {"messages": user(f"So {CALL}"), "logprobs": True, "top_logprobs": 1}
    generating = {
        CHAT: chat | {"tools": [{"type": "function", "function": TOOL}]},
        COMPLETIONS: with_usage | {"prompt": "<|user|>a<|end|><|reply|>", "logprobs": 0},
        "/v1/responses": {"model": "local", "input": f"So {CALL}", "tools": [TOOL]},
    }
    for path, body in generating.items():
        yield path, http.post(path, json=body)
        yield f"{path} streamed", http.post(path, json=body | {"stream": True})
    yield "relayed", http.post(CHAT, json={"model": "remote", "messages": user("hi")})
    for name, stream in (("message", False), ("message streamed", True)):
        asked = {"model": "local", "messages": user("hi"), "max_tokens": 9, "stream": stream}
        yield name, http.post("/v1/messages", json=asked)
    yield "prefill", http.post("/v1/prefill", json=chat)
    yield "refused", http.post(CHAT, json=chat | {"n": 0})
    yield "failed", http.post(CHAT, json=chat | {"messages": user("a<nan>"), "stream": True})
    yield "unknown key", http.get("/v1/models", headers=bearer("other"))

    response = http.post("/v1/responses", json=generating["/v1/responses"]).json()
    yield "response", http.get(path := f"/v1/responses/{response['id']}")
    yield "input items", http.get(f"{path}/input_items")
    yield "response deleted", http.delete(path)

    yield "conversation", (made := http.post("/v1/conversations", json={}))
    path = f"/v1/conversations/{made.json()['id']}"
    yield "items", (added := http.post(f"{path}/items", json={"items": user("hi")}))
    yield "item", http.get(f"{path}/items/{added.json()['first_id']}")
    yield "conversation deleted", http.delete(path)

    for path in ("/v1/models", "/v1/models/local", "/health", "/ready", "/status", "/"):
        yield path, http.get(path)
    yield "usage", http.get("/v1/usage")
    yield "user erased", http.delete("/v1/users/ana")
    yield "purged", http.delete("/v1/cache")


def _bodies(response):
    if response.headers["content-type"] == "application/json":
        return [response.json()]
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    # A Responses event's fields depend on its type.
    return [{each["type"]: each} if "type" in each else each for each in map(json.loads, events)]


def _field_paths(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _field_paths(each, f"{prefix}[]")
    elif isinstance(value, dict):
        for name, each in value.items():
            yield f"{prefix}.{name}"
            yield from _field_paths(each, f"{prefix}.{name}")
