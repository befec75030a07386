"""A page of items."""

import sys
from typing import NamedTuple

from briskgate.errors import NotFoundError
from briskgate.gateway.history.records import Item, Path
from briskgate.gateway.history.store import History

PAGE_BYTES = 4 * 2**20  # a page ends with the item that takes it past this


class Cursor(NamedTuple):
    after: str | None  # an item's id
    limit: int
    newest_first: bool


class Page(NamedTuple):
    items: list[Item]
    has_more: bool


async def list_items(history: History, path: Path, cursor: Cursor, end: int = sys.maxsize) -> Page:
    low = 0
    high = end
    if cursor.after:
        if (after := await history.position_of(cursor.after)) is None:
            raise NotFoundError(f"There is no item {cursor.after[:100]!r}.", param="after")
        low, high = (low, min(after, high)) if cursor.newest_first else (after + 1, high)
    items: list[Item] = []
    size = 0
    async for _, item in history.items(path.positions(low, high, newest_first=cursor.newest_first)):
        if len(items) == cursor.limit or size > PAGE_BYTES:
            return Page(items, has_more=True)
        items.append(item)
        size += item.size
    return Page(items, has_more=False)
