"""Messages, their parts, and the tools that a chat offers."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

Role = Literal["system", "user", "assistant", "tool"]
ToolKind = Literal["function", "custom_tool", "local_shell", "shell", "apply_patch"]
NAMESPACE_MARK = "__"


class Text(msgspec.Struct, frozen=True, tag=True, gc=False):
    text: str


class ToolCall(msgspec.Struct, frozen=True, tag=True, gc=False):
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut short
    written: str | None = None  # as for a Message


class Thought(msgspec.Struct, frozen=True, tag=True, gc=False):
    """What a model reasoned before it answered."""

    text: str


class Media(msgspec.Struct, frozen=True, tag=True, gc=False):
    """An image, or anything else that only an upstream can read. It is in `Message.written`."""

    kind: str


# Each kind of part is tagged, so that no two kinds can have the same cache key.
Part = Text | ToolCall | Thought | Media


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Role
    parts: list[Part]
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's message answers
    is_open: bool = False  # an assistant's that is to be continued
    # For upstreams: a JSON object of the fields in which the client's message differs from what
    # chat/writing.py makes of the above.
    written: str | None = None

    @classmethod
    def of(cls, role: Role, text: str) -> Self:
        return cls(role, [Text(text)])

    @property
    def content(self) -> str:
        """Its text parts, one to a line."""
        return "\n".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def thought(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Thought)])

    @property
    def media(self) -> list[str]:
        return [part.kind for part in self.parts if isinstance(part, Media)]

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def text(self) -> str:
        """Its content and its calls: what it adds to a prompt, less the template's framing.

        Its thought is left out, as templates leave it out of all but the latest turn.
        """
        return self.content + "".join([call.name + call.arguments for call in self.calls])


class Tool(msgspec.Struct, frozen=True):
    name: str  # as the model sees it
    description: str
    parameters: str  # a JSON Schema, as JSON
    is_strict: bool
    # A model sees every tool as a function. These say what the client knows it as.
    kind: ToolKind = "function"
    namespace: str | None = None  # then the name starts with this, and NAMESPACE_MARK


class Chat(msgspec.Struct, frozen=True):
    messages: list[Message]  # the turns
    system: list[Message] = []
    tools: list[Tool] = []
    variables: str | None = None  # for its template, as a JSON object
    opens_reply: bool = True  # the prompt ends with the heading of an assistant's turn

    @classmethod
    def of(cls, messages: list[Message], tools: Sequence[Tool] = ()) -> Self:
        """The system messages at the start become its system prompt."""
        system = list(takewhile(lambda message: message.role == "system", messages))
        return cls(messages[len(system) :], system, list(tools))

    @property
    def open_message(self) -> Message | None:
        """The last message, if the reply is to continue it."""
        return self.messages[-1] if self.messages and self.messages[-1].is_open else None


def join_pieces(messages: Iterable[Message]) -> list[Message]:
    """Makes one message of all that the assistant said at once, as a chat template wants.

    History and the Responses API keep a thought, each call, and the rest of an open message as
    items of their own.
    """
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if last and last.role == message.role == "assistant" and _goes_on(last, message):
            parts = message.parts
            if last.is_open and last.parts and parts:
                end = last.parts[-1]
                if isinstance(end, Text) and isinstance(parts[0], Text):
                    last.parts.pop()
                    parts = [Text(end.text + parts[0].text), *parts[1:]]
            last.parts.extend(parts)
            joined[-1] = replace(last, is_open=message.is_open, written=_both(last, message))
        else:
            joined.append(replace(message, parts=list(message.parts)))  # a copy, as it may grow
    return joined


def _both(first: Message, second: Message) -> str | None:
    if not (first.written and second.written):
        return first.written or second.written
    return to_json(json.loads(first.written) | json.loads(second.written))


def to_json(fields: Mapping[str, object]) -> str | None:
    """In the form of `written`."""
    return msgspec.json.encode(fields).decode() if fields else None


def _goes_on(last: Message, message: Message) -> bool:
    ends_in_thought = bool(last.parts) and isinstance(last.parts[-1], Thought)
    return last.is_open or ends_in_thought or bool(message.calls)
