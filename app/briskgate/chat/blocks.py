"""Writes parts as the content blocks of Anthropic's Messages API, for its clients and upstreams."""

import contextlib

import pydantic_core

from briskgate.chat.messages import (
    ANTHROPIC,
    Json,
    Media,
    Part,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    fields_in,
)


def block_json(part: Part) -> Json:
    """Native fields that name their own type are the whole block."""
    own = fields_in(ANTHROPIC, part.native)
    return own if "type" in own else _neutral_block(part) | own


def _neutral_block(part: Part) -> Json:
    match part:
        case Text(text) | Refusal(text):
            return {"type": "text", "text": text}
        case Reasoning(text):
            return {"type": "thinking", "thinking": text, "signature": ""}
        case ToolCall(id_, name, arguments):
            return {"type": "tool_use", "id": id_, "name": name, "input": _input(arguments)}
        case Media(kind, url):
            source = {"type": "url", "url": url}
            if inline := part.inline:
                source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
            return {"type": kind, "source": source} | ({"title": part.name} if part.name else {})
    return {}


def _input(arguments: str) -> Json:
    """Empty if the arguments were cut short, which the stop reason shows."""
    with contextlib.suppress(ValueError):
        if isinstance(value := pydantic_core.from_json(arguments, allow_inf_nan=False), dict):
            return value
    return {}
