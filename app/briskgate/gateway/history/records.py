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
from typing import Any, Self

import msgspec

from briskgate.chat.items import is_content
from briskgate.chat.messages import Message, Part, ToolCall
from briskgate.hashing import digest

FORMAT = 3  # a history takes it with its next item, and keeps its older items as they are
OBJECT_BYTES = 64  # about what an item or a part costs in memory, or in a listing, when empty


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def response_field(user: str, number: int) -> str:
    return f"by:{digest(user)}:{number}"


class Item(msgspec.Struct, frozen=True, omit_defaults=True):
    """A message. An assistant's is stored as several, as chat/items.py splits it."""

    message: Message
    id: str = msgspec.field(default_factory=lambda: new_id("msg"))
    is_cut_short: bool = False
    is_system_prompt: bool = False  # now or formerly; either way it is not part of a turn
    cache_key: str | None = None  # where the response cache may have a copy

    @classmethod
    def of(cls, message: Message) -> Self:
        """Under a new id of its kind."""
        first = message.parts[0] if message.parts else None
        return cls(message, new_id("fco" if message.call_id else id_prefix(first)))

    @property
    def characters(self) -> int:
        """About as many as it adds to a prompt."""
        return len(self.message.text) + 1

    @property
    def size(self) -> int:
        """In bytes, roughly. Limits on how much is read at once count this."""
        objects = 1 + len(self.message.parts)
        return len(msgspec.msgpack.encode(self.message)) + OBJECT_BYTES * objects


def id_prefix(first: Part | None) -> str:
    """OpenAI's, for an item that starts with this part."""
    if isinstance(first, ToolCall):
        return "fc"
    return "msg" if not first or is_content(first) else "rs"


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

    def belongs_to(self, person: str) -> bool:
        """A conversation is shared by all who have spoken in it. Branches of a tree of responses
        are not, so a tree is a person's only if it is theirs alone."""
        return person in self.users and (bool(self.conversation) or len(self.users) == 1)
