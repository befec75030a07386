"""Messages, their parts, and the tools that a chat offers, in the terms of no one API.

History stores messages as they are here, so a change to their fields needs a new format there.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, Self

import msgspec
import pydantic_core
from msgspec.structs import replace

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
ToolKind = Literal["function", "custom_tool", "local_shell", "shell", "apply_patch", "tool_search"]
NAMESPACE_MARK = "__"
# The dialects that clients speak. Each is also the `api` of the upstreams that speak it.
OPENAI = "openai"
RESPONSES = "responses"
ANTHROPIC = "anthropic"
UNKNOWN_ISSUER = ""


class Native(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Fields that only one API understands. They go to no other."""

    dialect: str
    json: str  # an object
    issuer: str | None = None  # if they are signed or encrypted, the upstream that can read them

    @classmethod
    def of(
        cls, dialect: str, fields: Mapping[str, object], issuer: str | None = None
    ) -> Self | None:
        return cls(dialect, msgspec.json.encode(fields).decode(), issuer) if fields else None

    @property
    def fields(self) -> Json:
        fields: Json = pydantic_core.from_json(self.json)
        return fields


def fields_in(dialect: str, native: Native | None) -> Json:
    return native.fields if native and native.dialect == dialect else {}


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, kw_only=True):
    native: Native | None = None


class Text(_Part, frozen=True, tag="text"):
    text: str


class Reasoning(_Part, frozen=True, tag="reasoning"):
    """What a model thought before it went on. Its text is empty if its provider hides that."""

    text: str


class Refusal(_Part, frozen=True, tag="refusal"):
    text: str


class ToolCall(_Part, frozen=True, tag="call"):
    id: str
    name: str  # as the model sees it
    arguments: str  # JSON, unless the reply was cut short
    kind: ToolKind = "function"  # these two are as for its Tool
    namespace: str | None = None


class Media(_Part, frozen=True, tag="media"):
    kind: Literal["image", "document", "audio"]
    url: str = ""  # a data: URL holds the bytes themselves
    file_id: str = ""  # in place of a URL, of a file that was uploaded to OpenAI
    name: str = ""
    detail: str = ""

    @property
    def inline(self) -> tuple[str, str] | None:
        """The media type and the base64 of a data: URL."""
        head, _, data = self.url.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            return None
        return head.removeprefix("data:").partition(";")[0], data


class Opaque(_Part, frozen=True, tag="opaque"):
    """A part that is all in its native fields, such as the result of a provider's own tool."""

    kind: str
    is_optional: bool = False  # another API can go on without it


Part = Text | Reasoning | Refusal | ToolCall | Media | Opaque


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Role
    parts: list[Part]
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's message answers
    call_kind: ToolKind = "function"  # of that call
    is_error: bool = False  # that call failed
    is_open: bool = False  # an assistant's that is to be continued
    is_developers: bool = False  # a system message that came under OpenAI's newer role
    is_list: bool = False  # its content came as a list, though a string might have done
    native: Native | None = None

    @classmethod
    def of(cls, role: Role, text: str) -> Self:
        return cls(role, [Text(text)])

    @property
    def content(self) -> str:
        """Its text parts, one to a line."""
        text = "\n".join([part.text for part in self.parts if isinstance(part, Text)])
        return f"Error: {text}" if self.is_error else text

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def media(self) -> list[Media | Opaque]:
        """The parts that are not text, and that cannot be left out."""
        return [
            part
            for part in self.parts
            if isinstance(part, Media) or (isinstance(part, Opaque) and not part.is_optional)
        ]

    @property
    def text(self) -> str:
        """Its content and its calls: what it adds to a prompt, less the template's framing.

        Its reasoning is left out, as templates leave it out of all but the latest turn.
        """
        return self.content + "".join([call.name + call.arguments for call in self.calls])

    @property
    def is_plain(self) -> bool:
        """Whether a string can stand for its content."""
        if self.is_list or len(self.parts) != 1:
            return False
        return isinstance(self.parts[0], Text) and not self.parts[0].native

    @property
    def is_blank_system(self) -> bool:
        """Such a message only carries settings or tools, for its own API."""
        if self.role != "system":
            return False
        return not (self.media or any(isinstance(part, Text) for part in self.parts))

    def neutral(self) -> "Message":
        """Without any trace of the API that it came in."""
        parts = [
            replace(part, native=None) if part.native else part
            for part in self.parts
            if not (isinstance(part, Opaque) and part.is_optional)
        ]
        return replace(self, parts=parts, is_developers=False, is_list=False, native=None)


class Tool(msgspec.Struct, frozen=True):
    name: str  # as the model sees it
    description: str
    parameters: str  # a JSON Schema, as JSON
    is_strict: bool
    # A model sees every tool as a function. These say what the client knows it as.
    kind: ToolKind = "function"
    namespace: str | None = None  # then the name starts with this, and NAMESPACE_MARK
    # A message of the chat defines it, so a prompt's list of tools stays as it was without it.
    is_found: bool = False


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


def join_items(messages: Iterable[Message]) -> list[Message]:
    """Makes one message of all that the assistant said at once, as a chat template wants.

    History and the Responses API keep its reasoning, each call, and the rest of an open message as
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
            joined[-1] = replace(
                last,
                name=last.name or message.name,
                is_open=message.is_open,
                is_list=last.is_list or message.is_list,
                native=last.native or message.native,
            )
        else:
            joined.append(replace(message, parts=list(message.parts)))  # a copy, as it may grow
    return joined


def _goes_on(last: Message, message: Message) -> bool:
    """Only words that follow words start another message."""
    meeting = (*last.parts[-1:], *message.parts[:1])
    return last.is_open or not all(isinstance(part, Text | Refusal) for part in meeting)
