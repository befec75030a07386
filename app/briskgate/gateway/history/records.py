"""The stored form of history, as JSON. It is users' data: a change needs a new FORMAT.

A history is one document of the archive. It holds a conversation, or a tree of responses, or a
conversation with the responses made in it:

    head             Head
    <position>       Item; positions count up from 0, and a deleted item leaves a gap
    at:<item id>     that item's position, also once it is deleted
    <response id>    Response
    by:<user>:<n>    the id of a user's nth response, where there is no conversation
"""

import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal, Self

import msgspec
from msgspec.structs import replace

from briskgate.chat.messages import Media, Message, Part, Text, Thought, ToolCall, ToolKind, to_json
from briskgate.hashing import digest

FORMAT = 2  # the newest. A history stays at 1 until it has a user, or an item that needs more
OBJECT_BYTES = 64  # about what an item or a part costs in memory, or in a listing, when empty


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def response_field(user: str, number: int) -> str:
    return f"by:{digest(user)}:{number}"


class StoredCall(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    name: str  # as the model sees it
    arguments: str
    namespace: str | None = None
    written: str | None = None  # as a ToolCall has it


class Item(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str = msgspec.field(default_factory=lambda: new_id("msg"))
    role: Literal["system", "developer", "user", "assistant", "tool"]
    parts: list[str]
    name: str | None = None
    call: StoredCall | None = None  # an assistant's, in place of parts
    call_id: str | None = None  # of the call whose result the parts are
    is_cut_short: bool = False
    is_system_prompt: bool = False  # now or formerly; either way it is not part of a turn
    cache_key: str | None = None  # where the response cache may have a copy
    # These, and a call's last two, came with format 2.
    thought: str | None = None  # an assistant's, in place of parts
    tool_kind: ToolKind = "function"  # of its call, or of the call that it answers
    is_open: bool = False  # the next item continues it
    written: str | None = None  # as a Message has it
    media: list[str] = []  # the kinds of those in `written`

    @classmethod
    def of_thought(cls, id_: str, thought: str) -> Self:
        return cls(id=id_, role="assistant", parts=[], thought=thought)

    @property
    def format(self) -> int:
        """The oldest that can hold it."""
        newer = (self.thought is not None, self.tool_kind != "function", self.is_open, self.written)
        return 2 if any(newer) or (self.call and (self.call.namespace or self.call.written)) else 1

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def characters(self) -> int:
        """About as many as it adds to a prompt."""
        call = len(self.call.name) + len(self.call.arguments) if self.call else 0
        return sum(map(len, self.parts)) + len(self.parts) + call

    @property
    def size(self) -> int:
        """In bytes, roughly. Limits on how much is read at once count this."""
        of_call = (self.call.id, self.call.written) if self.call else ()
        labels = (self.thought, self.written, self.name, self.call_id, *of_call)
        objects = 1 + len(self.parts)
        return self.characters + sum(map(len, filter(None, labels))) + OBJECT_BYTES * objects

    @property
    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        parts: list[Part] = [Text(text) for text in self.parts]
        if call := self.call:
            parts.append(ToolCall(call.id, call.name, call.arguments, call.written))
        if self.thought is not None:
            parts.append(Thought(self.thought))
        parts += map(Media, self.media)
        written = self.written
        if self.role == "developer" and not written:
            written = to_json({"role": self.role})
        return Message(role, parts, self.name, self.call_id, self.is_open, written)


def with_written(items: list[Item], written: dict[str, Any]) -> list[Item]:
    """Shares out a message's own fields among its items, so that each goes with the right one."""
    if not written:
        return items
    first, *rest = items
    if first.thought is None or not rest:
        return [replace(first, written=to_json(written)), *rest]
    of_thought = {name: value for name, value in written.items() if name.startswith("reasoning")}
    others = {name: value for name, value in written.items() if name not in of_thought}
    return [replace(first, written=to_json(of_thought)), *with_written(rest, others)]


class Path(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line through a history's items, with enough counts that a turn need not read them all."""

    spans: list[tuple[int, int]] = []  # of positions, ascending; one unless responses branch
    turns: int = 0  # users' messages
    system: list[int] = []  # the positions of its system prompt
    window_start: int = 0  # the position from which the last prompt took its turns,
    window_budget: int = 0  # and the tokens that it had for them

    def __contains__(self, position: int) -> bool:
        return any(start <= position < stop for start, stop in self.spans)

    def positions(self, low: int, high: int, *, newest_first: bool) -> Iterator[int]:
        ranges = [range(max(start, low), min(stop, high)) for start, stop in self.spans]
        for each in reversed(ranges) if newest_first else ranges:
            yield from reversed(each) if newest_first else each


class Conversation(msgspec.Struct, frozen=True):
    id: str
    created_at: int
    metadata: dict[str, str]
    path: Path = Path()
    microseconds: int = 0  # past `created_at`, to order those of one second

    @classmethod
    def new(cls, id_: str, metadata: dict[str, str]) -> Self:
        seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
        return cls(id_, seconds, metadata, microseconds=microseconds)


class Response(msgspec.Struct, frozen=True):
    details: dict[str, Any]  # the response object, less its output
    path: Path  # it ends with the output
    own_items: tuple[int, int] | None  # those deleted with it; None if a conversation has them
    outputs: int = 1  # items
    users: list[str] = []

    @property
    def output_positions(self) -> range:
        return range(self.path.spans[-1][1] - self.outputs, self.path.spans[-1][1])


class Head(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    birth: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))  # ids can be reused
    revision: str = ""
    length: int = 0  # positions taken
    responses: int = 0
    conversation: Conversation | None = None
    users: dict[str, int] = {}  # who has taken a turn, and how many `by:` fields each has
