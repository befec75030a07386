"""Finds a tenant's histories by their labels."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from briskgate.errors import NotFoundError, UnavailableError
from briskgate.gateway.history import labels
from briskgate.gateway.history.conversations import StoredConversation
from briskgate.gateway.history.records import Head
from briskgate.gateway.history.store import Histories, History
from briskgate.store.contracts import Found

PAGE = 128
MIGRATION_SECONDS = 20  # that a listing waits for the first release's history to be labelled


class Query(NamedTuple):
    user: str | None
    metadata: Mapping[str, str]
    after: Found | None
    limit: int
    newest_first: bool


class Listing(NamedTuple):
    heads: list[Head]  # each has a conversation
    last: Found | None  # where the next page starts, if there is one


async def list_conversations(histories: Histories, query: Query) -> Listing:
    """It reads those of the rarest label that is asked for, and checks the others on each."""
    wanted = [labels.conversations_with(*pair) for pair in query.metadata.items()]
    wanted += map(labels.conversations_of, filter(None, (query.user, histories.person)))
    await _wait_for_labels(histories)
    counts = {
        each: await histories.store.checked(histories.store.archive.count(histories.tenant, each))
        for each in wanted
    }
    rarest = min(wanted, key=counts.__getitem__, default=labels.CONVERSATIONS)

    heads: list[Head] = []
    last = None
    async for found, history in walk(histories, rarest, query.after, descending=query.newest_first):
        if history.is_head_damaged or not history.head:
            continue
        own = labels.labels_of_head(history.head)
        if own and own.place == found.place and own.names >= {rarest, *wanted}:
            if len(heads) == query.limit:
                return Listing(heads, last)
            heads.append(history.head)
            last = found
    return Listing(heads, None)


async def locate(histories: Histories, conversation_id: str) -> Found:
    history = (await StoredConversation.open(histories, conversation_id)).history
    if not (history.head and (own := labels.labels_of_head(history.head))):
        raise NotFoundError(
            f"There is no conversation {conversation_id[:256]!r}. To go on past one that has been "
            "deleted, send the page's next_cursor as cursor.",
            param="after",
        )
    return Found(own.place, history.id)


async def walk(
    histories: Histories,
    label: str,
    after: Found | None = None,
    *,
    descending: bool = False,
) -> AsyncIterator[tuple[Found, History]]:
    """Some may have lost the label, or be gone."""
    find = histories.store.archive.find
    while page := await histories.store.checked(
        find(histories.tenant, label, after, PAGE, descending=descending)
    ):
        for after in page:
            yield after, await histories.open(after.name)
        await asyncio.sleep(0)


async def _wait_for_labels(histories: Histories) -> None:
    try:
        await asyncio.wait_for(
            histories.store.checked(histories.store.archive.labelled()), MIGRATION_SECONDS
        )
    except TimeoutError:
        message = "The conversations of an earlier release are still being indexed."
        raise UnavailableError(message, code="indexing") from None
