"""A chat in the shapes that transformers gives to templates, with all of its text shielded."""

from collections.abc import Callable
from typing import Any

import pydantic_core

from briskgate.gateway.request import Chat, Message, Tool, ToolCall
from briskgate.hashing import digest

Json = dict[str, Any]


def as_template_input(chat: Chat, shield: Callable[[str], str]) -> tuple[list[Json], list[Json]]:
    """Its messages and its tools."""

    def shielded(value: Any) -> Any:
        if isinstance(value, dict):
            return {shield(key): shielded(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(shielded, value))
        return shield(value) if isinstance(value, str) else value

    def spell(message: Message) -> Json:
        spelled: Json = {"role": message.role, "content": shield(message.content)}
        if name := message.name or called.get(message.call_id or ""):
            spelled["name"] = shield(name)
        if message.calls:
            spelled["tool_calls"] = shielded(list(map(_call, message.calls)))
        if message.call_id:
            spelled["tool_call_id"] = _short_id(message.call_id)
        return spelled

    called = {call.id: call.name for message in chat.messages for call in message.calls}
    tools = shielded(list(map(spell_tool, chat.tools)))
    return list(map(spell, chat.system + chat.messages)), tools


def spell_tool(tool: Tool) -> Json:
    parameters = pydantic_core.from_json(tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _call(call: ToolCall) -> Json:
    try:  # this parser limits nesting, and refuses half a surrogate pair
        arguments = pydantic_core.from_json(call.arguments or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def _short_id(id_: str) -> str:
    return digest(id_)[:9]  # Mistral's templates refuse any other length
