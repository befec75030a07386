"""What can be done to a conversation."""

from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from briskgate.errors import NotFoundError
from briskgate.gateway.history.listing import Cursor, Page, list_items
from briskgate.gateway.history.records import Conversation, Item
from briskgate.gateway.history.store import Histories, History, damaged
from briskgate.gateway.history.transaction import Transaction
from briskgate.gateway.offload import offload
from briskgate.hashing import digest


class StoredConversation:
    """It can be opened before it exists. Until then, reading it raises NotFoundError."""

    def __init__(self, id_: str, history: History) -> None:
        self.id = id_
        self.history = history

    @classmethod
    async def open(cls, histories: Histories, id_: str) -> Self:
        return cls(id_, await histories.open(digest(id_)))  # an id is any text

    @property
    def record(self) -> Conversation:
        if not (self.history.head and self.history.head.conversation):
            raise self._not_found()
        return self.history.head.conversation

    async def create(
        self, metadata: dict[str, str], items: list[Item], users: Sequence[str]
    ) -> None:
        async def change(transaction: Transaction) -> None:
            new = Conversation.new(self.id, metadata)
            transaction.add_users(users)
            path = await offload(transaction.append, new.path, items)
            transaction.set_conversation(replace(new, path=path))

        await self.history.update(change)

    async def set_metadata(self, metadata: dict[str, str]) -> None:
        async def change(transaction: Transaction) -> None:
            transaction.set_conversation(replace(self.record, metadata=metadata))

        await self.history.update(change)

    async def add(self, items: list[Item]) -> None:
        async def change(transaction: Transaction) -> None:
            path = await offload(transaction.append, self.record.path, items)
            transaction.set_conversation(replace(self.record, path=path))

        await self.history.update(change)

    async def list_items(self, cursor: Cursor) -> Page:
        return await list_items(self.history, self.record.path, cursor)

    async def item(self, item_id: str) -> Item:
        _, item = await self._find(item_id)
        if not item:
            raise damaged("This item")
        return item

    async def remove(self, item_id: str) -> None:
        async def change(transaction: Transaction) -> None:
            position, item = await self._find(item_id)
            transaction.remove(position, item)
            turns = self.record.path.turns - bool(item and item.message.role == "user")
            path = replace(self.record.path, turns=turns, window_start=0)  # more may fit now
            transaction.set_conversation(replace(self.record, path=path))

        await self.history.update(change)

    async def delete(self) -> None:
        """Deletes the responses that were made in it too, and any that follow those."""
        if not (self.history.is_head_damaged or self.history.head):
            raise self._not_found()
        await self.history.erase()

    async def _find(self, item_id: str) -> tuple[int, Item | None]:
        """The item is None if it is damaged."""
        path = self.record.path
        position = await self.history.position_of(item_id)
        if position is not None and position in path:
            async for found in self.history.scan([position]):
                return found
        raise NotFoundError(f"There is no item {item_id[:100]!r}.", code="item_not_found")

    def _not_found(self) -> NotFoundError:
        message = f"There is no conversation {self.id[:256]!r}."
        return NotFoundError(message, code="conversation_not_found")
