"""A chat in the shapes that transformers gives to templates, with all of its text escaped."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import pydantic_core

from briskgate.chat.messages import Chat, Json, Message
from briskgate.chat.turns import with_numbered_calls
from briskgate.chat.writing import message_json, tool_json
from briskgate.gateway.prompt.thoughts import Thoughts


class TemplateInput:
    def __init__(self, escape: Callable[[str], str], thoughts: Thoughts) -> None:
        self.escape = escape
        self._thought_field = thoughts.field
        markers = thoughts.syntax[:2] if thoughts.syntax else ()
        self._thought_markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")

    def of(self, chat: Chat) -> tuple[list[Json], list[Json]]:
        """Returns its messages and its tools."""
        chat = with_numbered_calls(chat)
        tool_names = {call.id: call.name for message in chat.messages for call in message.calls}
        said = (each for each in chat.system + chat.messages if not each.is_blank_system)
        listed = [tool_json(tool) for tool in chat.tools if not tool.is_found]
        return [self._write(message, tool_names) for message in said], self.escaped(listed)

    def escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self.escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        return self.escape(value) if isinstance(value, str) else value

    def _write(self, message: Message, tool_names: dict[str, str]) -> Json:
        written = message_json(message)
        if message.role == "assistant":  # its template may look for a thought in the content
            parts = self._thought_markers.split(written["content"])
            parts[::2] = map(self.escape, parts[::2])
            written["content"] = "".join(parts)
        else:
            written["content"] = self.escape(written["content"])
        if thought := written.pop("reasoning_content", None):
            written[self._thought_field] = self.escape(thought)
        if name := message.name or tool_names.get(message.call_id or ""):
            written["name"] = self.escape(name)
        if calls := written.get("tool_calls"):
            written["tool_calls"] = self.escaped(list(map(_for_template, calls)))
        return written


def _for_template(call: Json) -> Json:
    """Templates take a call's arguments as an object, where the API has them as text."""
    arguments = call["function"]["arguments"]
    # This parser limits nesting, and refuses half a surrogate pair.
    with contextlib.suppress(ValueError):
        arguments = pydantic_core.from_json(arguments.strip() or "{}", allow_inf_nan=False)
    if not isinstance(arguments, dict):  # as when its reply was cut short
        arguments = {} if arguments is None else {"arguments": arguments}
    return call | {"function": call["function"] | {"arguments": arguments}}
