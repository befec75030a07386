"""A stored response. Its id starts with that of its history, so no index is needed."""

import re
from typing import Self

from msgspec.structs import replace

from briskgate.errors import DamagedError, NotFoundError
from briskgate.gateway.history.listing import Cursor, Page, list_items
from briskgate.gateway.history.records import Item, Response
from briskgate.gateway.history.store import Histories, History
from briskgate.gateway.history.transaction import Transaction
from briskgate.hashing import digest

ID = re.compile(r"resp_([0-9a-f]{32})[0-9a-f]{24}")


def response_id(history_id: str | None, nonce: str) -> str:
    """`nonce` is 24 hex digits. A response that has no history gets an id of the same form."""
    return f"resp_{history_id or digest(nonce)}{nonce}"


def history_id_of(response_id: str) -> str | None:
    return match[1] if (match := ID.fullmatch(response_id)) else None


class StoredResponse:
    def __init__(self, id_: str, history: History, record: Response) -> None:
        self.id = id_
        self.history = history
        self.record = record

    @classmethod
    async def open(cls, histories: Histories, id_: str) -> Self:
        history = await _open_history(histories, id_)
        if history.head and (record := await history.get(id_, Response)):
            return cls(id_, history, record)
        raise _not_found(id_)

    async def output(self) -> list[Item]:
        """Its output, less any items that have been deleted from its conversation."""
        return [item async for _, item in self.history.items(self.record.output_positions)]

    async def list_inputs(self, cursor: Cursor) -> Page:
        """Its own input, and every turn before that."""
        end = self.record.output_positions.start
        return await list_items(self.history, self.record.path, cursor, end)


async def delete_response(histories: Histories, id_: str) -> None:
    """Responses that follow it go on without its turn. It need not be readable."""
    history = await _open_history(histories, id_)

    async def change(transaction: Transaction) -> None:
        if not await history.has(id_):
            raise _not_found(id_)
        try:
            record = await history.get(id_, Response)
        except DamagedError:  # its items cannot be found, and stay until their history goes
            record = None
        own_items = record.own_items if record else None
        async for position, item in history.scan(range(*own_items or (0, 0))):
            transaction.remove(position, item)
        transaction.fields[id_] = None
        transaction.has_unknown_copies |= not (record and transaction.head)
        if transaction.head:  # without one, nothing in the history can be read, and all of it goes
            head = replace(transaction.head, responses=transaction.head.responses - 1)
            transaction.head = head if head.responses or head.conversation else None

    await history.update(change)


async def _open_history(histories: Histories, response_id: str) -> History:
    if not (history_id := history_id_of(response_id)):
        raise _not_found(response_id)
    return await histories.open(history_id)


def _not_found(id_: str) -> NotFoundError:
    return NotFoundError(f"There is no response {id_[:100]!r}.", code="response_not_found")
