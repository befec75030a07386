"""Messages, their parts, and the tools that a chat offers."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

Role = Literal["system", "user", "assistant", "tool"]


class Text(msgspec.Struct, frozen=True, tag=True, gc=False):
    text: str


class ToolCall(msgspec.Struct, frozen=True, tag=True, gc=False):
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut short


# Each kind of part is tagged, so that no two kinds can have the same cache key.
Part = Text | ToolCall


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Role
    parts: list[Part]
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's message answers

    @classmethod
    def of(cls, role: Role, text: str) -> Self:
        return cls(role, [Text(text)])

    @property
    def content(self) -> str:
        """Its text parts, one to a line."""
        return "\n".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def text(self) -> str:
        """Its content and its calls: all that it adds to a prompt, less the template's framing."""
        return self.content + "".join([call.name + call.arguments for call in self.calls])


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: str  # a JSON Schema, as JSON
    is_strict: bool


class Chat(msgspec.Struct, frozen=True):
    messages: list[Message]  # the turns
    system: list[Message] = []
    tools: list[Tool] = []

    @classmethod
    def of(cls, messages: list[Message], tools: Sequence[Tool] = ()) -> Self:
        """The system messages at the start become its system prompt."""
        system = list(takewhile(lambda message: message.role == "system", messages))
        return cls(messages[len(system) :], system, list(tools))


def join_calls(messages: Iterable[Message]) -> list[Message]:
    """Adds each call that stands alone to the assistant's message before it.

    History and the Responses API keep each call as an item of its own, but a chat template wants
    one message for all that the assistant said at once.
    """
    joined: list[Message] = []
    for message in messages:
        if message.calls and joined and joined[-1].role == "assistant":
            joined[-1].parts.extend(message.parts)
        else:
            joined.append(replace(message, parts=list(message.parts)))  # a copy, as it may grow
    return joined
