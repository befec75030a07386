"""Writes messages and tools in the JSON of OpenAI's chat API, which templates take as well."""

import contextlib
import json
from collections.abc import Iterable

import pydantic_core

from briskgate.chat.messages import (
    OPENAI,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Reasoning,
    Refusal,
    Text,
    Tool,
    ToolCall,
    fields_in,
)


def message_json(message: Message) -> Json:
    """With only what a chat template reads."""
    fields: Json = {"role": message.role, "content": message.content}
    if message.name:
        fields["name"] = message.name
    if reasoning := message.reasoning:
        fields["reasoning_content"] = reasoning
    if calls := message.calls:
        fields["tool_calls"] = list(map(_function_call_json, calls))
    if message.call_id:
        fields["tool_call_id"] = message.call_id
    return fields


def whole_message_json(message: Message) -> Json:
    """With its media, and with all that it has in this dialect."""
    fields = message_json(message)
    if message.is_developers:
        fields["role"] = "developer"
    if message.is_plain and not message.native:
        return fields
    if calls := message.calls:
        fields["tool_calls"] = list(map(call_json, calls))
    content = []
    for part in message.parts:
        own = fields_in(OPENAI, part.native)
        if isinstance(part, Reasoning) or (isinstance(part, Opaque) and "type" not in own):
            for name, value in own.items():  # a reply may have reasoned in several places
                are_lists = isinstance(value, list) and isinstance(fields.get(name), list)
                fields[name] = fields[name] + value if are_lists else value
        elif isinstance(part, Refusal) and not message.is_list:
            fields["refusal"] = part.text
        elif not isinstance(part, ToolCall):
            content.append(part_json(part) | own)
    if message.is_list or any(part["type"] != "text" for part in content):
        fields["content"] = content
    fields |= fields_in(OPENAI, message.native)
    if fields.get("reasoning_content", "") is None:
        del fields["reasoning_content"]
    return fields


def part_json(part: Part) -> Json:
    match part:
        case Text(text):
            return {"type": "text", "text": text}
        case Refusal(text):
            return {"type": "refusal", "refusal": text}
        case Media("image"):
            image = {"url": part.url, "detail": part.detail, "file_id": part.file_id}
            return {"type": "image_url", "image_url": without_blanks(image)}
        case Media("audio") if inline := part.inline:
            audio = {"data": inline[1], "format": inline[0].removeprefix("audio/")}
            return {"type": "input_audio", "input_audio": audio}
        case Media():
            source = "file_url" if part.url.startswith(("http:", "https:")) else "file_data"
            file = {source: part.url, "file_id": part.file_id, "filename": part.name}
            return {"type": "file", "file": without_blanks(file)}
    return {}


def call_json(call: ToolCall) -> Json:
    fields = _function_call_json(call)
    lay_over(fields, fields_in(OPENAI, call.native))
    if fields["type"] != "function":
        del fields["function"]
    return fields


def without_blanks(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def lay_over(fields: Json, more: Json) -> None:
    """An object in both keeps its own members too."""
    for name, value in more.items():
        are_objects = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = fields[name] | value if are_objects else value


def tool_json(tool: Tool) -> Json:
    """Without `strict`, which a model is not to read in its prompt."""
    parameters = pydantic_core.from_json(tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def definitions(tools: Iterable[Tool]) -> str:
    """What a model reads of tools that are found in the middle of a chat."""
    functions = [tool_json(tool)["function"] for tool in tools]
    return f"These tools can now be called: {json.dumps(functions, ensure_ascii=False)}"


def strict_tool_json(tool: Tool) -> Json:
    fields = tool_json(tool)
    if tool.is_strict:
        fields["function"]["strict"] = True
    return fields


def partial_object(text: str) -> Json:
    """As much of an object as there is, since its reply may have been cut short."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    return {}


def _function_call_json(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments or "{}"}
    return {"id": call.id, "type": "function", "function": function}
