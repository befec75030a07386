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


def tool_json(tool: Tool) -> Json:
    """Without `strict`, which a model is not to read in its prompt."""
    parameters = pydantic_core.from_json(tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _call_json(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments or "{}"}
    return {"id": call.id, "type": "function", "function": function}
