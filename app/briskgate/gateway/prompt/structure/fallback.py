"""Tools for a template that has none: all of it becomes plain text in ordinary messages."""

import json
from itertools import groupby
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
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # they become one message, since some templates insist that roles alternate
            results = (f"<tool_response>{each['content']}</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_spelled, run)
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


def _with_calls_spelled(message: Json) -> Json:
    if not (calls := message.get("tool_calls")):
        return message
    content = message["content"] + "".join(_spell(call["function"]) for call in calls)
    return {"role": "assistant", "content": content}


def _spell(function: Json) -> str:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return f"{SYNTAX.opening}{function['name']}{SYNTAX.middle}{arguments}{SYNTAX.closing}"
