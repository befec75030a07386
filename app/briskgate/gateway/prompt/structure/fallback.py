"""Tools for a template that has none: all of it becomes plain text in ordinary messages."""

import json
from typing import Any

from briskgate.gateway.prompt.structure.syntax import CallSyntax

Json = dict[str, Any]

SYNTAX = CallSyntax(
    opening='<tool_call>{"name": "',
    middle='", "arguments": ',
    closing="}</tool_call>",
    # With a newline here, a small model that only wants a new line would be made to call again.
    separator='}</tool_call><tool_call>{"name": "',
)
INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write <tool_call>{{"name": "tool_name", "arguments": {{...}}}}</tool_call>
Its result comes back in <tool_response>. When you need no tool, answer in plain text."""


def as_plain_messages(messages: list[Json], tools: list[Json], *, has_system: bool) -> list[Json]:
    """`has_system` says whether the template takes a system message."""
    plain: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            if before.get("role") == "tool":  # some templates insist that roles alternate
                result = f"{plain.pop()['content']}\n{result}"
            plain.append({"role": "user", "content": result})
        elif calls := message.get("tool_calls"):
            content = message["content"] + "".join(_spell(call["function"]) for call in calls)
            plain.append({"role": "assistant", "content": content})
        else:
            plain.append(message)
    if not tools:
        return plain

    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = INSTRUCTIONS.format(tools=listed)
    (first, *rest) = plain
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, *plain]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _spell(function: Json) -> str:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return f"{SYNTAX.opening}{function['name']}{SYNTAX.middle}{arguments}{SYNTAX.closing}"
