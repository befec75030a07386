"""Writes messages and tools in the JSON of OpenAI's chat API, which templates take as well."""

from typing import Any

import pydantic_core

from briskgate.chat.messages import Message, Tool, ToolCall

Json = dict[str, Any]


def message_json(message: Message) -> Json:
    written: Json = {"role": message.role, "content": message.content}
    if message.name:
        written["name"] = message.name
    if thought := message.thought:
        written["reasoning_content"] = thought
    if calls := message.calls:
        written["tool_calls"] = list(map(_call_json, calls))
    if message.call_id:
        written["tool_call_id"] = message.call_id
    return written


def as_written(message: Message) -> Json:
    """With all that its client sent, for an upstream."""
    written = message_json(message)
    for call, fields in zip(message.calls, written.get("tool_calls", ()), strict=True):
        if call.written:
            lay_over(fields, pydantic_core.from_json(call.written))
            if fields["type"] != "function":
                del fields["function"]
    if message.written:
        written |= pydantic_core.from_json(message.written)
        if written.get("reasoning_content", "") is None:
            del written["reasoning_content"]
    return written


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


def strict_tool_json(tool: Tool) -> Json:
    written = tool_json(tool)
    if tool.is_strict:
        written["function"]["strict"] = True
    return written


def _call_json(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments or "{}"}
    return {"id": call.id, "type": "function", "function": function}
