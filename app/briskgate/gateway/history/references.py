"""The ids of output items, and the finding of stored items by their ids alone."""

import re

from msgspec.structs import replace

from briskgate.chat.messages import Opaque, Part
from briskgate.errors import InvalidRequestError, NotFoundError
from briskgate.gateway.history.recall import MAX_BYTES
from briskgate.gateway.history.records import Item, id_prefix
from briskgate.gateway.history.responses import history_id_of
from briskgate.gateway.history.store import Histories, History
from briskgate.hashing import digest

OUTPUT_ID = re.compile(r"(?:(?P<given>.+)__|[a-z]+_)(?P<history>[0-9a-f]{32})?[0-9a-f]{24,28}")


def item_id(first: Part, given: object, history_id: str | None, nonce: str) -> str:
    """Of the output item that starts with this part. It holds the id of its history, so no index
    is needed. It also holds any id that an upstream gave it, which that one will want back."""
    if not isinstance(given, str):
        return f"{id_prefix(first)}_{history_id or ''}{nonce}"
    return (
        f"{given}__{history_id}{nonce}" if history_id and not isinstance(first, Opaque) else given
    )


def upstreams_id(id_: object) -> str | None:
    """Of an item that a client sends back. None if the item was never an upstream's."""
    if not isinstance(id_, str):
        return None
    return match["given"] if (match := OUTPUT_ID.fullmatch(id_[:512])) else id_


async def find_items(
    histories: Histories,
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
        history_id = (match["history"] if (match := OUTPUT_ID.fullmatch(id_)) else None) or own
        if history_id and history_id not in opened:
            opened[history_id] = await histories.open(history_id)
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
        items.append(Item.of(replace(item.message, is_open=False)))
    return items


async def _find(history: History, id_: str) -> Item | None:
    if history.head and (position := await history.position_of(id_)) is not None:
        async for _, item in history.items([position]):
            return item
    return None
