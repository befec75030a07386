"""Takes out of a request what an upstream has refused as unknown, if it can be done without.

That is what release 0.1.0 never sent, so that no upstream which worked with it stops working.
"""

import re
from collections.abc import Iterator
from typing import Any

from briskgate.chat.writing import Json
from briskgate.gateway.models.remote.refusals import RefusalError
from briskgate.gateway.models.remote.request_body import callable_tools
from briskgate.gateway.request import Request, SamplingOptions

COMPLAINT = re.compile(
    r"unknown|unrecogni[sz]ed|unsupported|unexpected|extra|additional|remove|cannot find"
    r"|not (support|permit|allow|recogni)|only allowed",
    re.IGNORECASE,
)
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Without one of these the reply would not be what was asked for.
NEEDED = {
    *SamplingOptions.__struct_fields__,
    *("model", "messages", "prompt", "stream", "n", "stop", "seed", "echo", "max_tokens"),
    *("max_completion_tokens", "top_logprobs", "response_format", "tools", "tool_choice"),
    *("functions", "function_call", "audio", "web_search_options", "moderation", "suffix"),
}
# And so for these, unless they have this value.
HARMLESS = {
    "reasoning_effort": "none",
    "modalities": ["text"],
    "verbosity": "medium",
    "store": False,
}
NEEDED_WITHIN = {
    *("role", "content", "name", "tool_calls", "tool_call_id", "function_call", "audio"),
    *("type", "text", "image_url", "input_audio", "file", "video_url", "custom"),
    *("id", "function", "arguments", "description", "parameters", "strict"),
}


def wants_new_limit_name(body: Json, refusal: RefusalError) -> bool:
    """OpenAI's reasoning models do. Others ignore that name, so it is never tried first."""
    is_named = "max_completion_tokens" in refusal.message or refusal.param == "max_tokens"
    is_refused = refusal.code == "unsupported_parameter" or COMPLAINT.search(refusal.message)
    return "max_tokens" in body and is_named and bool(is_refused)


def retreat(request: Request, body: Json, refusal: RefusalError) -> list[str]:
    """Changes the body, and returns the names of what it took out or made plain."""
    named = set(NAME.findall(f"{refusal.param or ''} {refusal.message}"))
    if COMPLAINT.search(refusal.message):
        as_param = set(NAME.findall(refusal.param or ""))
        if dropped := _drop(body, as_param) or _drop(body, named):
            return dropped
    return _make_plain(request, body, named)


def drop_within(body: Json, names: frozenset[str]) -> None:
    """Takes these out of its messages, parts, calls and tools."""
    for fields in _objects_within(body):
        for name in (fields.keys() & names) - NEEDED_WITHIN:
            del fields[name]


def _drop(body: Json, named: set[str]) -> list[str]:
    names = (body.keys() & named) - NEEDED
    dropped = {name for name in names if body[name] == HARMLESS.get(name, body[name])}
    for name in dropped:
        del body[name]
    within = {name for fields in _objects_within(body) for name in fields.keys() & named}
    within -= NEEDED_WITHIN
    drop_within(body, frozenset(within))
    return sorted(dropped | within)


def _make_plain(request: Request, body: Json, named: set[str]) -> list[str]:
    """Forms that some servers refuse as invalid, and that have an older equivalent."""
    changed = set()
    for message in body.get("messages", ()):
        if message["role"] == "developer" and named & {"developer", "role"}:
            message["role"] = "system"
            changed.add("developer")
        content = message["content"]
        is_text = not isinstance(content, str) and all(p["type"] == "text" for p in content or ())
        if is_text and named & {"content", "sequence", "array"}:
            message["content"] = "\n".join(part["text"] for part in content or ())
            changed.add("content")
    choice = body.get("tool_choice")
    is_narrow = isinstance(choice, dict) or choice == "none"
    if is_narrow and named & {"tool_choice", "allowed_tools", "tools"}:
        del body["tool_choice"]
        body.pop("tools", None)
        body.pop("parallel_tool_calls", None)
        body |= callable_tools(request.tools, request.output)
        changed.add("tool_choice")
    return sorted(changed)


def _objects_within(body: Json) -> Iterator[Json]:
    for message in _objects(body.get("messages")):
        yield message
        yield from _objects(message.get("content"))
        yield from _with_functions(message.get("tool_calls"))
    yield from _with_functions(body.get("tools"))


def _with_functions(given: Any) -> Iterator[Json]:
    for fields in _objects(given):
        yield fields
        yield from _objects([fields.get("function")])


def _objects(given: Any) -> list[Json]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
