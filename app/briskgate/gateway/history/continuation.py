"""What a request asks of stored history, and what history is told of its reply."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from briskgate.gateway.events import Delta, Usage
from briskgate.gateway.history.records import Item


class Answer(NamedTuple):
    """A reply with one choice."""

    response_id: str
    model: str
    created_at: int
    ended_at: int | None
    choice: Delta
    items: list[Item]  # the choice, as a message and calls
    usage: Usage
    dropped_turns: int
    cache_key: str | None  # where the response cache may have a copy


class Continuation(NamedTuple):
    """New items that follow a conversation, or an earlier response, or start a new history.

    They are stored with their answer if there is a conversation, or a response to describe.
    """

    items: list[Item]
    conversation_id: str | None = None
    previous_response_id: str | None = None
    instructions: str | None = None  # a system prompt for this turn alone
    # A chat creates its conversation if need be, and its system prompt replaces the stored one.
    is_chat: bool = False
    # Gives the response object to store under the answer's id, less its output.
    describe: Callable[[Answer], dict[str, Any]] | None = None
    users: Sequence[str] = ()  # whose turn it is

    @property
    def is_stored(self) -> bool:
        return bool(self.conversation_id or self.describe)
