"""One turn on stored history: recall what fits, and afterwards store the question and answer."""

import sys
import time
from typing import Any

from msgspec.structs import replace

from briskgate.errors import ConflictError, InvalidRequestError
from briskgate.gateway.events import Delta
from briskgate.gateway.history.records import Conversation, Head, Item, Path, Response, join_calls
from briskgate.gateway.history.store import Draft, Thread
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import Chat, Message, ToolCall

CHARACTERS_PER_TOKEN = 16  # far more than any chat has, so reading that much fills a context
FRAMING_CHARACTERS = 20
BUDGET_SLACK = 1.25  # a budget that has grown by more than this looks again at dropped turns


class Turn:
    """The work does not grow with the history: only the last prompt's window is read."""

    def __init__(
        self,
        thread: Thread,
        path: Path,
        items: list[Item],
        *,
        conversation_id: str | None = None,
        instructions: str | None = None,
        new_system: bool = False,
    ) -> None:
        """With `new_system`, system items that lead `items` replace the stored system prompt."""
        self.thread, self._path, self._items = thread, path, items
        self._conversation_id, self._new_system = conversation_id, new_system
        self._instructions = [Message("system", instructions)] if instructions else []
        self._birth = thread.head.birth if thread.head else None
        self._turn_starts: list[int] = []  # the positions of the recalled turns
        self._room = 0  # about how many tokens the system prompt leaves for turns
        self.skipped_turns = 0

    async def recall(self, budget: int, context: int, *, may_drop: bool) -> Chat:
        path, new = self._path, Chat.of([item.message for item in self._items])
        system = [item.message async for _, item in self.thread.items(path.system)]
        if new.system and self._new_system:
            if new.system == system:  # clients that send it with every turn store it once
                self._items = self._items[len(system) :]
            system, new = new.system, Chat(new.messages)
        elif not path.turns:
            system, new = system + new.system, Chat(new.messages)
        system = self._instructions + system

        self._room = max(1, budget - sum(len(message.content) for message in system) // 4)
        has_window = may_drop and self._room <= path.window_budget * BUDGET_SLACK
        earlier = await self._read_turns(path.window_start if has_window else 0, context)
        if not (system or earlier or self._items):
            raise InvalidRequestError("There is no input, and no history.", param="input")
        return Chat(join_calls(earlier + new.system + new.messages), system)

    async def store(self, reply: Reply, details: dict[str, Any] | None = None) -> None:
        """All of it or none. With `details`, also as the response that they describe."""
        answer = answer_items(reply)
        items = self._items + answer

        async def change(draft: Draft) -> None:
            head = draft.head or Head()
            if self._birth not in (None, head.birth):
                await self.thread.forget_copies([reply.cache_key] if reply.cache_key else [])
                raise ConflictError(
                    "The history was deleted during this turn, which is not stored.",
                    code="deleted",
                    forbid_retry=True,  # a chat would create it again
                )
            conversation = None
            if self._conversation_id is not None:  # it may have grown since it was recalled
                conversation = head.conversation or Conversation(
                    self._conversation_id, int(time.time()), {}
                )
            before = conversation.path if conversation else self._path
            path = replace(
                draft.append(before, items, new_system=self._new_system),
                window_start=self._window_start(reply.dropped_turns, head.length),
                window_budget=self._room,
            )
            if conversation:
                draft.set_conversation(replace(conversation, path=path))
            if details and draft.head:
                own_items = None if conversation else (head.length, head.length + len(items))
                draft.fields[details["id"]] = Response(details, path, own_items, len(answer))
                draft.head = replace(draft.head, responses=head.responses + 1)

        await self.thread.update(change)

    async def _read_turns(self, start: int, context: int) -> list[Message]:
        """From `start`, or else the newest that more than fill the context."""
        messages, unread, is_whole = list[Message](), context * CHARACTERS_PER_TOKEN, not start
        positions = self._path.positions(start, sys.maxsize, newest_first=True)
        kept, self._turn_starts, self.skipped_turns = 0, [], 0  # a fallback recalls afresh
        async for position, item in self.thread.items(positions):
            if item.is_system_prompt:
                continue
            messages.append(item.message)
            unread -= len(messages[-1].text) + FRAMING_CHARACTERS
            if item.role == "user":
                self._turn_starts.append(position)
                kept = len(messages)
                if unread < 0:
                    is_whole = False
                    break
            elif item.is_system and 0 < kept == len(messages) - 1:
                self._turn_starts[-1], kept = position, kept + 1  # it opens that turn
        self._turn_starts.reverse()
        if not is_whole:
            self.skipped_turns = self._path.turns - len(self._turn_starts)
            del messages[kept:]  # an answer whose question has been deleted
        return messages[::-1]

    def _window_start(self, dropped_turns: int, first_new: int) -> int:
        if not dropped_turns:
            return 0
        new = [at for at, item in enumerate(self._items, first_new) if item.role == "user"]
        for index in range(len(new)):
            while new[index] > first_new and self._items[new[index] - first_new - 1].is_system:
                new[index] -= 1
        return [*self._turn_starts, *new, first_new][dropped_turns - self.skipped_turns]


def answer_items(reply: Reply) -> list[Item]:
    """Of its one choice so far: the message, unless there are only calls, and then the calls."""
    (choice,) = reply.completion().choices or [Delta(0, "")]
    message = Item(id=reply.part_id("msg"), role="assistant", parts=[choice.text])
    items = [message] if choice.text or not choice.calls else []
    for piece in choice.calls:
        call = ToolCall(reply.part_id("call", 0, piece.index), piece.name or "", piece.arguments)
        items.append(
            Item(id=reply.part_id("fc", piece.index), role="assistant", parts=[], call=call)
        )
    items[-1] = replace(items[-1], is_cut_short=choice.is_cut_short)
    return [replace(item, cache_key=reply.cache_key) for item in items]
