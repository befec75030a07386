"""A chat in the shapes that transformers gives to templates, with all of its text escaped."""

import contextlib
from collections.abc import Callable
from typing import Any

import pydantic_core

from briskgate.chat.messages import Chat, Message
from briskgate.chat.writing import Json, message_json, tool_json
from briskgate.hashing import digest


def as_template_input(chat: Chat, escape: Callable[[str], str]) -> tuple[list[Json], list[Json]]:
    """Returns its messages and its tools."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {escape(key): escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(escaped, value))
        return escape(value) if isinstance(value, str) else value

    def write(message: Message) -> Json:
        written = message_json(message)
        written["content"] = escape(written["content"])
        if name := message.name or tool_names.get(message.call_id or ""):
            written["name"] = escape(name)
        if calls := written.get("tool_calls"):
            written["tool_calls"] = escaped(list(map(_for_template, calls)))
        if message.call_id:
            written["tool_call_id"] = _short_id(message.call_id)
        return written

    tool_names = {call.id: call.name for message in chat.messages for call in message.calls}
    tools = escaped(list(map(tool_json, chat.tools)))
    return list(map(write, chat.system + chat.messages)), tools


def _for_template(call: Json) -> Json:
    """Templates take a call's arguments as an object, where the API has them as text."""
    arguments = call["function"]["arguments"]
    # This parser limits nesting, and refuses half a surrogate pair.
    with contextlib.suppress(ValueError):
        arguments = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False)
    return call | {
        "id": _short_id(call["id"]),
        "function": call["function"] | {"arguments": arguments},
    }


def _short_id(id_: str) -> str:
    return digest(id_)[:9]  # Mistral's templates refuse any other length
