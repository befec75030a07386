"""Erases one person: their history, cached replies and name in usage, and replicas' copies."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.errors import ConflictError, DamagedError, NotFoundError, UnavailableError
from briskgate.gateway.accounts.book import Accounts
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.erasures import Erasures
from briskgate.gateway.cache.responses import ResponseCache
from briskgate.gateway.history import labels
from briskgate.gateway.history.directory import walk
from briskgate.gateway.history.records import response_field
from briskgate.gateway.history.responses import delete_response
from briskgate.gateway.history.store import Histories, History, HistoryStore
from briskgate.gateway.history.transaction import Transaction
from briskgate.store.contracts import StoreError
from briskgate.store.stores import Stores


class Erased(NamedTuple):
    conversations: int
    responses: int
    cached_replies: int


class Eraser:
    def __init__(
        self,
        histories: HistoryStore,
        cache: ResponseCache,
        accounts: Accounts,
        erasures: Erasures,
        stores: Stores,
    ) -> None:
        self._histories = histories
        self._cache = cache
        self._accounts = accounts
        self._erasures = erasures
        self._stores = stores

    async def erase(self, tenant: str, user: str) -> Erased:
        """If a store fails, it raises UnavailableError once it has erased all that it can.

        The first notice stops the person's turns that are under way. The second covers requests
        that came since, and could still read their history.
        """
        replies = 0
        with contextlib.suppress(StoreError):  # the second time will tell
            replies = await self._erase_copies(tenant, user)
        conversations, responses = await _erase_history_of(self._histories.of(tenant), user)
        await self._histories.checked(self._accounts.forget_user(tenant, user))
        try:
            replies += await self._erase_copies(tenant, user)
            await self._stores.purge_context(keys.pattern(tenant, None))
        except StoreError:
            message = "The history is erased, but the cache's store is out of reach. Call again."
            raise UnavailableError(message, code="store_unavailable") from None
        return Erased(conversations, responses, replies)

    @contextlib.asynccontextmanager
    async def unless_erased(
        self, tenant: str, users: Sequence[str], mark: int
    ) -> AsyncIterator[None]:
        """For storing a turn that started at the mark. Raises ConflictError.

        An erasure posts its notice and then looks for history, and a turn is written and then looks
        for a notice, so one of the two always sees the other.
        """
        if await self._erased_since(tenant, users, mark):
            raise _erased_meanwhile()
        yield
        if erased := await self._erased_since(tenant, users, mark):
            for user in erased:
                await _erase_history_of(self._histories.of(tenant), user)
            raise _erased_meanwhile()

    async def _erase_copies(self, tenant: str, user: str) -> int:
        await self._erasures.post_user(tenant, user)
        return await self._cache.forget_user(keys.user_tag(tenant, user))

    async def _erased_since(self, tenant: str, users: Sequence[str], mark: int) -> list[str]:
        erasures = self._erasures
        if self._stores.notices is self._stores.archive.notices:
            await self._histories.checked(erasures.confirm(), is_write=True)
        else:  # history must not fail with a Redis that holds only caches
            await erasures.catch_up()
        return [user for user in users if erasures.is_erased(erasures.owners(tenant, [user], mark))]


def _erased_meanwhile() -> ConflictError:
    message = "The user was erased during this turn, which is not stored."
    return ConflictError(message, code="deleted", forbid_retry=True)


async def _erase_history_of(histories: Histories, user: str) -> tuple[int, int]:
    """Returns how many conversations and responses went.

    A conversation goes whole, since its other turns may repeat what the person said. Of a tree of
    responses only the person's own go, since many people may branch from one.
    """
    conversations = 0
    responses = 0
    async for _, history in walk(histories, labels.of_user(user)):
        if history.is_head_damaged:
            await history.erase()
        elif not ((head := history.head) and user in head.users):
            continue
        elif head.conversation:
            await history.erase()
            conversations += 1
            responses += head.responses
        else:
            responses += await _erase_responses(histories, history, user, head.users[user])
    return conversations, responses


async def _erase_responses(histories: Histories, history: History, user: str, count: int) -> int:
    fields = [response_field(user, number) for number in range(count)]
    erased = 0
    for field in fields:
        with contextlib.suppress(NotFoundError, DamagedError):  # it was deleted before
            await delete_response(histories, await history.get(field, str) or "")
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
