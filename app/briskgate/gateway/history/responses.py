"""A stored response. Its id starts with that of its thread, so no index is needed."""

import re
import secrets
from typing import Self

from msgspec.structs import replace

from briskgate.errors import NotFoundError
from briskgate.gateway.history.listing import Cursor, Page, list_items
from briskgate.gateway.history.records import Item, Path, Response
from briskgate.gateway.history.store import Draft, Thread, Threads
from briskgate.gateway.history.turn import Turn

ID = re.compile(r"resp_([0-9a-f]{32})[0-9a-f]{24}")


def new_response_id(thread_id: str | None) -> str:
    return f"resp_{thread_id or secrets.token_hex(16)}{secrets.token_hex(12)}"


async def begin_first_turn(
    threads: Threads, tenant: str, items: list[Item], instructions: str | None
) -> Turn:
    """Reads the thread that is not there yet, so that a store that is down refuses at once."""
    thread = await threads.open(tenant, secrets.token_hex(16))
    return Turn(thread, Path(), items, instructions=instructions)


class StoredResponse:
    def __init__(self, id_: str, thread: Thread, record: Response) -> None:
        self.id, self.thread, self.record = id_, thread, record

    @classmethod
    async def open(cls, threads: Threads, tenant: str, id_: str) -> Self:
        if match := ID.fullmatch(id_):
            thread = await threads.open(tenant, match[1])
            if record := await thread.get(id_, Response):
                return cls(id_, thread, record)
        raise _not_found(id_)

    def begin_turn(self, items: list[Item], instructions: str | None) -> Turn:
        return Turn(self.thread, self.record.path, items, instructions=instructions)

    async def output(self) -> list[Item]:
        """Less any items that have been deleted from its conversation."""
        return [item async for _, item in self.thread.items(self.record.output_positions)]

    async def list_inputs(self, cursor: Cursor) -> Page:
        """Those of the turns before it too."""
        end = self.record.output_positions.start
        return await list_items(self.thread, self.record.path, cursor, end)

    async def delete(self) -> None:
        """Responses that follow it go on without its turn."""

        async def change(draft: Draft) -> None:
            if not draft.head or not await self.thread.get(self.id, Response):
                raise _not_found(self.id)
            async for position, item in self.thread.items(range(*self.record.own_items or (0, 0))):
                draft.remove(position, item)
            draft.fields[self.id] = None
            head = replace(draft.head, responses=draft.head.responses - 1)
            draft.head = head if head.responses or head.conversation else None

        await self.thread.update(change)


def _not_found(id_: str) -> NotFoundError:
    return NotFoundError(f"There is no response {id_[:100]!r}.", code="response_not_found")
