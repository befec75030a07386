"""How a model writes tool calls, learnt by giving its template some to render."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

Render = Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]  # messages, tools
MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class CallSyntax(NamedTuple):
    """opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing"""

    opening: str
    middle: str
    closing: str
    separator: str | None  # None if a reply can hold only one call

    @property
    def marker(self) -> str | None:
        """What announces calls. Without one, they are known only by opening the reply."""
        return match[0] if (match := MARKER.match(self.opening)) else None


def learn_syntax(render: Render) -> CallSyntax | None:
    """None unless the template shows the model its tools, and writes arguments as JSON."""
    arguments = {"probe_key": "probe_value"}
    spelled = '{"probe_key": "probe_value"}'
    field = {"probe_key": {"type": "string", "description": "A key."}}
    schema = {"type": "object", "properties": field, "required": ["probe_key"]}
    function = {"name": "probe_tool", "description": "A probe.", "parameters": schema}
    called = {"name": "probe_tool", "arguments": arguments}
    call = {"id": "call00000", "type": "function", "function": called}

    def answer(**fields: object) -> str:
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", **fields},
        ]
        try:
            return render(messages, [{"type": "function", "function": function}])
        except Exception:  # a template is a program, and may refuse in any way
            return ""

    before, found, ending = answer(content="probe_text").partition("probe_text")
    if not found or "probe_tool" not in before:
        return None

    def literals(count: int) -> tuple[str, ...]:
        between = rf"(.*?)probe_tool(.+?){re.escape(spelled)}" * count
        whole = rf"{re.escape(before.rstrip())}\s*{between}(.*?)\s*{re.escape(ending.strip())}\s*"
        match = re.fullmatch(whole, answer(content="", tool_calls=[call] * count), re.DOTALL)
        is_sound = match and match[1] and "probe_" not in "".join(match.groups())
        return match.groups() if match and is_sound else ()

    if not (one := literals(1)):
        return None
    (opening, middle, closing) = one
    two = literals(2)
    return CallSyntax(opening, middle, closing, separator=two[2] if two else None)
