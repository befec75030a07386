"""Finds stored items by their ids alone, for a request that refers to them."""

import re

from msgspec.structs import replace

from briskgate.errors import InvalidRequestError, NotFoundError
from briskgate.gateway.history.recall import MAX_BYTES
from briskgate.gateway.history.records import Item, new_id
from briskgate.gateway.history.responses import history_id_of
from briskgate.gateway.history.store import History, HistoryStore
from briskgate.hashing import digest

OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]{24,26}")  # as `item_id` makes it


def item_id(prefix: str, history_id: str | None, nonce: str) -> str:
    """Of an output item. It starts with the id of its history, so no index is needed."""
    return f"{prefix}_{history_id or ''}{nonce}"


async def find_items(
    histories: HistoryStore,
    tenant: str,
    ids: list[str],
    conversation_id: str | None,
    previous_response_id: str | None,
) -> list[Item]:
    """Copies, under new ids. An id that names no history is sought in the request's own."""
    own = digest(conversation_id) if conversation_id else history_id_of(previous_response_id or "")
    opened: dict[str, History] = {}
    items = []
    size = 0
    for id_ in ids:
        history_id = match[1] if (match := OUTPUT_ID.fullmatch(id_)) else own
        if history_id and history_id not in opened:
            opened[history_id] = await histories.open(tenant, history_id)
        if not (history_id and (item := await _find(opened[history_id], id_))):
            raise NotFoundError(
                f"There is no stored item {id_[:100]!r}. Send the item itself in its place.",
                param="input",
                code="item_not_found",
            )
        size += item.size
        if size > MAX_BYTES:
            message = f"The items referred to are over {MAX_BYTES // 2**20} MB."
            raise InvalidRequestError(message, param="input")
        items.append(replace(item, id=new_id(id_.partition("_")[0]), is_open=False))
    return items


async def _find(history: History, id_: str) -> Item | None:
    if history.head and (position := await history.position_of(id_)) is not None:
        async for _, item in history.items([position]):
            return item
    return None
