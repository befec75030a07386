"""What may be taken out of a request that an upstream has refused, or put in other words.

Only what is known to leave the reply as it is. Any other refusal goes back to the client.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from briskgate.chat.messages import Json
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.settings.schema import REDIRECTING_FIELDS

UNKNOWN_FIELD = re.compile(
    r"unknown|unrecogni[sz]ed|unsupported|unexpected|extra|additional|remove|cannot find"
    r"|not (support|permit|allow|recogni)|only allowed",
    re.IGNORECASE,
)
OF_VALUE = re.compile(r"\b(values?|one of)\b", re.IGNORECASE)
OF_EFFORT = re.compile(r"reasoning.?effort|not support (thinking|reasoning)", re.IGNORECASE)
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# These label a request, speed it up, advise on its style, or ask for what the gateway does itself.
HINTS = {
    *("user", "safety_identifier", "metadata", "prediction", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control", "cache_prompt"),
    *("encoding_format", "top_n", "verbosity"),
}
# Between APIs these are left out too, and named. None changes what the model is asked.
CROSSING_HINTS = HINTS | {
    *("store", "service_tier", "client_metadata", "prompt_cache_options"),
    *("context_management", "diagnostics", "speed"),
}
# With these values, they ask for what a server that does not know them does anyway.
NEUTRAL = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": True,
    "reasoning_effort": "none",
    "service_tier": "auto",
    "store": False,
}
# A server's notes on a finished reply of its own, which mean nothing to one that refuses them.
REPLY_NOTES = {
    *("reasoning_content", "reasoning", "reasoning_details", "extra_content", "annotations"),
    *("provider_specific_fields", "parsed", "parsed_arguments", "index"),
}
# `drop` may name one of these for the request's own field, and a message needs its own.
STRUCTURE = {
    *("role", "content", "name", "tool_calls", "tool_call_id", "function_call", "audio"),
    *("type", "text", "image_url", "input_audio", "file", "video_url", "custom"),
    *("id", "input", "source", "function", "arguments", "description", "parameters", "strict"),
}


def unknown_names(failure: AttemptError) -> set[str]:
    """Every word of a refusal of unknown fields. A refusal of a field's value gives none."""
    is_of_value = failure.code == "unsupported_value" or OF_VALUE.search(failure.message)
    return _words(failure) if UNKNOWN_FIELD.search(failure.message) and not is_of_value else set()


def drop_harmless(body: Json, failure: AttemptError) -> list[str]:
    """Changes the body, and returns the names of what it took out or put in an older form."""
    named = unknown_names(failure)
    neutral = {name for name, value in NEUTRAL.items() if body.get(name) == value}
    dropped = _remove([body], (named & (HINTS | neutral)) | (HINTS & {failure.param or ""}))
    dropped |= _drop_within(body, named & {"cache_control"})
    # A request for embeddings may have a field of this name, which nothing has checked.
    messages = [] if body.keys() & {"input", "documents"} else objects_in(body.get("messages"))
    finished = messages[:-1] if body.get("continue_final_message") else messages
    replies = [each for each in finished if each["role"] == "assistant"]
    dropped |= _remove(list(_within(replies)), named & REPLY_NOTES)
    return sorted(dropped or _use_older_forms(messages, _words(failure)))


def fit_effort(holder: Json, name: str, failure: AttemptError) -> bool:
    """For the effort of a client of another API, which agents send whatever their model is. One
    above high is lowered, and any other that is refused is left to the model."""
    if name not in holder or not OF_EFFORT.search(f"{failure.param} {failure.message}"):
        return False
    if holder[name] in ("xhigh", "max"):
        holder[name] = "high"
    else:
        del holder[name]
    return True


def drop_named(body: Json, names: frozenset[str]) -> set[str]:
    """For an upstream's `drop`. Returns those that it found. Names are compared in any case, as a
    server written in Go would read them, so no other spelling of `model` stays either."""
    dropped = _drop_within(body, names.difference(REDIRECTING_FIELDS))
    for fields in objects_in([body, body.get("extra_body")]):
        for name in list(fields):
            is_ours = fields is body and name == "model"
            if not is_ours and (name.casefold() in names or name.casefold() == "model"):
                del fields[name]
                dropped.add(name.casefold())
    return dropped - {"model"}


def _drop_within(body: Json, names: Collection[str]) -> set[str]:
    """Takes these out of its messages, parts, calls and tools. Returns those that it found."""
    if not (wanted := set(names) - STRUCTURE):
        return set()
    objects = [
        *_within(objects_in(body.get("messages"))),
        *objects_in(body.get("system")),
        *_with_functions(body.get("tools")),
    ]
    return _remove(objects, wanted)


def _use_older_forms(messages: list[Json], named: set[str]) -> set[str]:
    changed = set()
    for message in messages:
        if message["role"] == "developer" and named & {"developer", "role"}:
            message["role"] = "system"
            changed.add("developer")
        content = message["content"]
        is_text = not isinstance(content, str) and all(
            p.get("type") == "text" and "text" in p for p in content or ()
        )
        if is_text and named & {"content", "sequence", "array"}:
            message["content"] = "\n".join(part["text"] for part in content or ())
            changed.add("content")
    return changed


def _words(failure: AttemptError) -> set[str]:
    return set(NAME.findall(f"{failure.param or ''} {failure.message}"))


def _remove(objects: list[Json], names: set[str]) -> set[str]:
    removed = set()
    for fields in objects:
        for name in fields.keys() & names:
            del fields[name]
            removed.add(name)
    return removed


def _within(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        yield message
        yield from objects_in(message.get("content"))
        yield from _with_functions(message.get("tool_calls"))


def _with_functions(given: Any) -> Iterator[Json]:
    for fields in objects_in(given):
        yield fields
        yield from objects_in([fields.get("function")])


def objects_in(given: Any) -> list[Json]:
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
