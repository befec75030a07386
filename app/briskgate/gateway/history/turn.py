"""One turn of a chat: the request with its history, and afterwards the storing of its answer."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Message, Reasoning
from briskgate.chat.turns import turn_starts
from briskgate.errors import ConflictError
from briskgate.gateway.events import Delta, Usage
from briskgate.gateway.history.records import Conversation, Head, Item, Path, Response
from briskgate.gateway.history.store import History
from briskgate.gateway.history.transaction import Transaction
from briskgate.gateway.offload import offload
from briskgate.gateway.prompt.thoughts import MARKERS, ThoughtSyntax
from briskgate.gateway.request import Request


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
    # Gives the request whatever else follows from its stored messages, once it has them.
    with_history: Callable[[Request], Request] | None = None

    @property
    def is_stored(self) -> bool:
        return bool(self.conversation_id or self.describe)


class Recalled(NamedTuple):
    """The stored history as a turn found it."""

    history: History
    birth: str | None  # of its head; None if it did not exist
    path: Path
    continuation: Continuation
    turn_starts: list[int]  # the positions of the turns that were read
    room: int  # about how many tokens the system prompt left for turns


class Turn(NamedTuple):
    request: Request
    skipped_turns: int = 0  # old ones that were not even read
    recalled: Recalled | None = None  # None for a request without stored history

    @property
    def history_id(self) -> str | None:
        return self.recalled.history.id if self.recalled else None

    @property
    def is_stored(self) -> bool:
        return bool(self.recalled and self.recalled.continuation.is_stored)

    @property
    def users(self) -> Sequence[str]:
        """Whose turn it is, even if it is not stored. A response can inherit them."""
        return self.recalled.continuation.users if self.recalled else ()

    @property
    def people(self) -> Sequence[str]:
        """With all who have spoken in its conversation, whose words its answer may repeat."""
        head = self.recalled.history.head if self.recalled else None
        return (*self.users, *(head.users if head and head.conversation else ()))

    async def store(self, answer: Answer, guard: AbstractAsyncContextManager[None]) -> None:
        """Stores the new items and their answer, all or none, within the guard.

        Once begun it runs to its end even if the client leaves. It may have to erase the cached
        copy of an answer whose history has been deleted.
        """
        if not (recalled := self.recalled):
            return
        dropped_turns = answer.dropped_turns

        async def change(transaction: Transaction) -> None:
            await _require_same_history(recalled, transaction, answer)
            first_new = transaction.head.length if transaction.head else 0
            window_start = 0
            if dropped_turns:
                starts = await offload(_turn_starts, recalled, first_new)
                window_start = starts[dropped_turns - self.skipped_turns]
            await offload(_append, recalled, transaction, answer, window_start)

        async def write() -> None:
            async with guard:
                await recalled.history.update(change, may_overdraw=True)

        storing = asyncio.create_task(write())
        try:
            await asyncio.shield(storing)
        except asyncio.CancelledError:
            await asyncio.gather(storing, return_exceptions=True)
            raise


async def _require_same_history(
    recalled: Recalled, transaction: Transaction, answer: Answer
) -> None:
    if recalled.birth and recalled.birth != (transaction.head and transaction.head.birth):
        await recalled.history.forget_copies([answer.cache_key] if answer.cache_key else [])
        raise ConflictError(
            "The history was deleted during this turn, which is not stored.",
            code="deleted",
            forbid_retry=True,  # a chat would create it again
        )


def _turn_starts(recalled: Recalled, first_new: int) -> list[int]:
    """The position of each turn of the prompt. New items without a user's message are the last."""
    new_starts = turn_starts(item.message.role for item in recalled.continuation.items)
    return [*recalled.turn_starts, *(first_new + start for start in new_starts), first_new]


def _with_open_thought(items: list[Item], answer: Answer) -> list[Item]:
    """A client opens a thought with a marker in a message's text. If the model took it for one, it
    is stored as one, since the rest of it is, and later turns would read it as the answer."""
    if not (items and items[-1].message.is_open):
        return items
    if answer.items[0].message.reasoning or answer.usage.reasoning_tokens:
        for markers in MARKERS.items():
            thought = ThoughtSyntax(*markers).unfinished_in(items[-1].message.content)
            if thought is not None:
                opened = Item(
                    Message("assistant", [Reasoning(thought)], is_open=True), items[-1].id
                )
                return [*items[:-1], opened] if thought else items[:-1]
    return items


def _append(
    recalled: Recalled, transaction: Transaction, answer: Answer, window_start: int
) -> None:
    continuation = recalled.continuation
    head = transaction.head or Head()
    answer_items = [replace(item, cache_key=answer.cache_key) for item in answer.items]
    items = _with_open_thought(continuation.items, answer) + answer_items

    conversation = None
    path = recalled.path
    if id_ := continuation.conversation_id:
        conversation = head.conversation or Conversation.new(id_, {})
        path = conversation.path  # which may have grown since it was recalled
    path = transaction.append(path, items, new_system=continuation.is_chat)
    path = replace(path, window_start=window_start, window_budget=recalled.room)

    transaction.add_users(continuation.users)
    if conversation:
        transaction.set_conversation(replace(conversation, path=path))
    if continuation.describe:
        own_items = None if conversation else (head.length, head.length + len(items))
        details = continuation.describe(answer)
        response = Response(details, path, own_items, len(answer_items), list(continuation.users))
        transaction.add_response(answer.response_id, response)
