"""Tools for a template that has none: all of it becomes plain text in ordinary messages.

The wording and its place were chosen on SmolLM2-1.7B, with other questions than the benchmark's.
"""

import json
from collections import Counter
from itertools import groupby

from briskgate.chat.messages import Json
from briskgate.gateway.prompt.structure.syntax import CallSyntax

SYNTAX = CallSyntax(
    opening='<tool_call>[{"name": "',
    middle='", "arguments": ',
    closing="}]</tool_call>",
    separator='}, {"name": "',
)
INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

To use a tool, reply with only:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
If no tool is needed, answer in plain text. Answer questions of general knowledge yourself."""
# More, as an agent brings, stay with the system prompt, since each turn would read them again.
FEW_TOOLS_CHARACTERS = 8000
BEFORE_RESULTS = "Let me check."  # for a turn that held nothing but calls
# Without this, a small model makes the same call again.
AFTER_RESULTS = "Use that result to answer me in plain text, unless you need a different tool."


def as_plain_messages(messages: list[Json], tools: list[Json]) -> list[Json]:
    """A few tools go just before the last question. Further back, a small model forgets them."""
    listing = json.dumps(tools, ensure_ascii=False)
    places = [at for at, each in enumerate(messages) if each["role"] == "user"] or [0]
    asked = places[0] if len(listing) > FEW_TOOLS_CHARACTERS else places[-1]
    before = _spelled(messages[:asked])
    after = _spelled(messages[asked:])
    if not tools:
        return before + after

    paragraphs = [INSTRUCTIONS.format(tools=listing)]
    if before and before[-1]["role"] == "system":
        paragraphs.insert(0, before.pop()["content"])
    return [*before, {"role": "system", "content": "\n\n".join(paragraphs)}, *after]


def _spelled(messages: list[Json]) -> list[Json]:
    """Calls that all have their results are named beside those, and not in the model's own turn.
    The smallest models would only write that turn again."""
    plain: list[Json] = []
    caller: Json = {}
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        alike = list(run)
        if not are_results:
            plain += map(_with_calls_spelled, alike)
            caller = alike[-1]
            continue
        calls = caller.get("tool_calls", [])
        answered = [result.get("tool_call_id") for result in alike]
        if calls and Counter(answered) == Counter({call["id"] for call in calls}):
            plain[-1]["content"] = caller["content"] or BEFORE_RESULTS
            plain.append(_results(alike, calls))
        else:
            plain.append(_results(alike, []))
    return plain


def _results(messages: list[Json], calls: list[Json]) -> Json:
    functions = {call["id"]: call["function"] for call in calls}
    lines = []
    for message in messages:
        tool = f"The tool {message['name']}" if "name" in message else "The tool"
        if function := functions.get(message.get("tool_call_id")):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            tool = f"Your call {function['name']}({arguments})"
        lines.append(f"{tool} returned: {message['content']}")
    return {"role": "user", "content": "\n".join([*lines, "", AFTER_RESULTS])}


def _with_calls_spelled(message: Json) -> Json:
    if not (calls := message.get("tool_calls")):
        return message
    spelled = json.dumps([call["function"] for call in calls], ensure_ascii=False)
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": f"{message['content']}<tool_call>{spelled}</tool_call>"}
