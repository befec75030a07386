"""Erases one person's history."""

import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.errors import DamagedError, NotFoundError
from briskgate.gateway.history import labels
from briskgate.gateway.history.directory import walk
from briskgate.gateway.history.records import response_field
from briskgate.gateway.history.responses import delete_response
from briskgate.gateway.history.store import History, HistoryStore
from briskgate.gateway.history.transaction import Transaction


class Erased(NamedTuple):
    conversations: int
    responses: int
    cached_replies: int


async def erase_history_of(histories: HistoryStore, tenant: str, user: str) -> tuple[int, int]:
    """Returns how many conversations and responses went.

    A conversation goes whole, since its other turns may repeat what the person said. Of a tree of
    responses only the person's own go, since many people may branch from one.
    """
    conversations = 0
    responses = 0
    async for _, history in walk(histories, tenant, labels.of_user(user)):
        if history.is_head_damaged:
            await history.erase()
        elif not ((head := history.head) and user in head.users):
            continue
        elif head.conversation:
            await history.erase()
            conversations += 1
            responses += head.responses
        else:
            responses += await _erase_responses(histories, tenant, history, user, head.users[user])
    return conversations, responses


async def _erase_responses(
    histories: HistoryStore, tenant: str, history: History, user: str, count: int
) -> int:
    fields = [response_field(user, number) for number in range(count)]
    erased = 0
    for field in fields:
        with contextlib.suppress(NotFoundError, DamagedError):  # it was deleted before
            await delete_response(histories, tenant, await history.get(field, str) or "")
            erased += 1

    async def forget_the_name(transaction: Transaction) -> None:
        if (head := transaction.head) and head.users.get(
            user
        ) == count:  # else a turn has come since
            others = {name: each for name, each in head.users.items() if name != user}
            transaction.head = replace(head, users=others)
            transaction.fields |= dict.fromkeys(fields)

    await history.load()
    if history.head:
        await history.update(forget_the_name)
    return erased
