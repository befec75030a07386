"""What can be done to a conversation."""

import contextlib
import time
from typing import Self

from msgspec.structs import replace

from briskgate.errors import DamagedError, NotFoundError
from briskgate.gateway.history.listing import Cursor, Page, list_items
from briskgate.gateway.history.records import Conversation, Item, Path
from briskgate.gateway.history.store import Draft, Thread, Threads
from briskgate.gateway.history.turn import Turn
from briskgate.hashing import digest


class StoredConversation:
    """What needs it to exist raises NotFoundError if it does not."""

    def __init__(self, id_: str, thread: Thread) -> None:
        self.id, self.thread = id_, thread

    @classmethod
    async def open(cls, threads: Threads, tenant: str, id_: str) -> Self:
        return cls(id_, await threads.open(tenant, digest(id_)))  # an id is any text

    @property
    def record(self) -> Conversation:
        if not (self.thread.head and self.thread.head.conversation):
            raise self._not_found()
        return self.thread.head.conversation

    def begin_turn(self, items: list[Item], instructions: str | None) -> Turn:
        path = self.record.path
        return Turn(self.thread, path, items, conversation_id=self.id, instructions=instructions)

    def begin_chat_turn(self, items: list[Item]) -> Turn:
        """It need not exist yet, and a system prompt in `items` replaces the one that it has."""
        path = self.record.path if self.thread.head else Path()
        return Turn(self.thread, path, items, conversation_id=self.id, new_system=True)

    async def create(self, metadata: dict[str, str], items: list[Item]) -> None:
        async def change(draft: Draft) -> None:
            new = Conversation(self.id, int(time.time()), metadata)
            draft.set_conversation(replace(new, path=draft.append(new.path, items)))

        await self.thread.update(change)

    async def set_metadata(self, metadata: dict[str, str]) -> None:
        async def change(draft: Draft) -> None:
            draft.set_conversation(replace(self.record, metadata=metadata))

        await self.thread.update(change)

    async def add(self, items: list[Item]) -> None:
        async def change(draft: Draft) -> None:
            path = draft.append(self.record.path, items)
            draft.set_conversation(replace(self.record, path=path))

        await self.thread.update(change)

    async def list_items(self, cursor: Cursor) -> Page:
        return await list_items(self.thread, self.record.path, cursor)

    async def find(self, item_id: str) -> tuple[int, Item]:
        path, position = self.record.path, await self.thread.position_of(item_id)
        if position is not None and position in path:
            async for found in self.thread.items([position]):
                return found
        raise NotFoundError(f"There is no item {item_id[:100]!r}.", code="item_not_found")

    async def remove(self, item_id: str) -> None:
        async def change(draft: Draft) -> None:
            position, item = await self.find(item_id)
            draft.remove(position, item)
            turns = self.record.path.turns - (item.role == "user")
            path = replace(self.record.path, turns=turns, window_start=0)  # more may fit now
            draft.set_conversation(replace(self.record, path=path))

        await self.thread.update(change)

    async def delete(self) -> None:
        """With the responses that were made in it, or from those."""

        async def change(draft: Draft) -> None:
            if not draft.head:
                raise self._not_found()
            with contextlib.suppress(DamagedError):  # which must not keep it from being deleted
                async for position, item in self.thread.items(range(draft.head.length)):
                    draft.remove(position, item)
            draft.head = None

        await self.thread.update(change)

    def _not_found(self) -> NotFoundError:
        message = f"There is no conversation {self.id[:256]!r}."
        return NotFoundError(message, code="conversation_not_found")
