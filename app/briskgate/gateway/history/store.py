"""Reads and changes the documents that hold history."""

import asyncio
import logging
import random
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from itertools import islice, takewhile
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from briskgate.errors import ConflictError, DamagedError, UnavailableError
from briskgate.gateway.cache.reply_indexes import ReplyIndexes
from briskgate.gateway.cache.responses import ResponseCache
from briskgate.gateway.history.records import FORMAT, Conversation, Head, Item, Path, Response
from briskgate.store.contracts import HEAD, Archive, StoreDownError, StoreError
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed

log = logging.getLogger(__name__)

PAGE = 64  # items read at once
ATTEMPTS = 50
Result = TypeVar("Result")


class HistoryStore:
    """The histories of all tenants."""

    def __init__(
        self, archive: Archive, cache: ResponseCache, indexes: ReplyIndexes, metrics: Metrics
    ) -> None:
        self.archive = archive
        self.is_healthy = True
        self._cache = cache
        self._indexes = indexes
        self._errors = metrics.store_errors

    async def open(self, tenant: str, id_: str) -> "History":
        """Its head is None if it does not exist."""
        history = History(self, tenant, id_)
        await history.load()
        return history

    async def forget_copies(self, tenant: str, cache_keys: list[str]) -> None:
        """Erases the cached replies of deleted history, and the tenant's indexes of replies."""
        await self._cache.forget(cache_keys)
        await self._indexes.erase(tenant)

    async def checked(self, call: Awaitable[Result], *, is_write: bool = False) -> Result:
        """Times a call to the archive, and turns its failure into an error for the client."""
        try:
            with Timed("store"):
                result = await call
        except StoreError as error:
            self._errors.labels("history").inc()
            if self.is_healthy:
                log.warning("Calls that need stored history are failing. %s", error)
            self.is_healthy = False
            raise UnavailableError(
                "The store of conversations is unavailable. The server's log has the cause.",
                code="store_unavailable",
                forbid_retry=is_write and isinstance(error, StoreDownError),  # it may yet be made
            ) from None
        self.is_healthy = True
        return result


class Transaction:
    """Changes to a history, to be written all or none. A head of None deletes the history."""

    def __init__(self, head: Head | None) -> None:
        self.head = head
        self.fields: dict[str, object] = {}
        self.cache_keys: list[str] = []  # copies of what is being deleted

    @property
    def deletes(self) -> bool:
        return self.head is None or None in self.fields.values()

    def append(self, path: Path, items: Sequence[Item], *, new_system: bool = False) -> Path:
        """System items that come before any turn join the system prompt, and with `new_system`
        those that lead `items` replace it."""
        head = self.head or Head()
        start = head.length
        stop = head.length + len(items)
        leading = len(list(takewhile(lambda item: item.is_system, items)))
        pinned = list(range(start, start + leading)) if new_system or not path.turns else []
        for position, item in enumerate(items, start):
            self.fields[str(position)] = replace(
                item, is_system_prompt=position < start + len(pinned)
            )
            self.fields[f"at:{item.id}"] = position
        self.head = replace(head, length=stop)

        spans = list(path.spans)
        if items:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        return replace(
            path,
            spans=spans,
            turns=path.turns + sum(item.role == "user" for item in items),
            system=pinned if new_system and pinned else path.system + pinned,
        )

    def set_conversation(self, conversation: Conversation) -> None:
        self.head = replace(self.head or Head(), conversation=conversation)

    def add_response(self, id_: str, response: Response) -> None:
        head = self.head or Head()
        self.fields[id_] = response
        self.head = replace(head, responses=head.responses + 1)

    def remove(self, position: int, item: Item) -> None:
        self.fields[str(position)] = None  # its id stays, for listings that go on after it
        if item.cache_key:
            self.cache_keys.append(item.cache_key)


class History:
    """One document of the archive. records.py describes its fields."""

    def __init__(self, store: HistoryStore, tenant: str, id_: str) -> None:
        self.id = id_
        self._key = f"{tenant}:{id_}"
        self._store = store
        self._tenant = tenant
        self.head: Head | None = None
        self._stored_head: bytes | None = None

    async def load(self) -> None:
        (self._stored_head,) = await self._read([HEAD])
        if self._stored_head and (found := _decode(self._stored_head, _Versioned).format) > FORMAT:
            raise UnavailableError(
                f"This history has format {found}, and this replica reads {FORMAT}.",
                code="newer_format",
            )
        self.head = _decode(self._stored_head, Head) if self._stored_head else None

    async def get(self, field: str, kind: type[Result]) -> Result | None:
        (value,) = await self._read([field])
        return _decode(value, kind) if value else None

    async def position_of(self, item_id: str) -> int | None:
        return await self.get(f"at:{item_id}", int)

    async def items(self, positions: Iterable[int]) -> AsyncIterator[tuple[int, Item]]:
        """Those that have not been deleted."""
        remaining = iter(positions)
        while page := list(islice(remaining, PAGE)):
            for position, value in zip(page, await self._read(list(map(str, page))), strict=True):
                if value:
                    yield position, _decode(value, Item)

    async def update(self, change: Callable[[Transaction], Awaitable[None]]) -> None:
        """If another writer gets in first, `change` is called again on what that one left."""
        for attempt in range(ATTEMPTS):
            await change(transaction := Transaction(self.head))
            head = transaction.head and replace(transaction.head, revision=secrets.token_hex(8))
            fields = (transaction.fields if head else {}) | {HEAD: head}
            encoded = {k: None if v is None else msgspec.json.encode(v) for k, v in fields.items()}
            write = self._store.archive.write(self._key, self._stored_head, encoded)
            if await self._store.checked(write, is_write=True):
                self.head = head
                self._stored_head = encoded[HEAD]
                if transaction.deletes:
                    await self.forget_copies(transaction.cache_keys)
                return
            await asyncio.sleep(random.uniform(0, 0.002 * attempt))
            await self.load()
        raise ConflictError("Too many calls are changing this history at once.", code="conflict")

    async def forget_copies(self, cache_keys: list[str]) -> None:
        await self._store.forget_copies(self._tenant, cache_keys)

    async def _read(self, fields: list[str]) -> list[bytes | None]:
        return await self._store.checked(self._store.archive.read(self._key, fields))


class _Versioned(msgspec.Struct):
    format: int


def _decode(value: bytes, kind: type[Result]) -> Result:
    try:
        return msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError as error:
        log.error("A stored %s cannot be read: %s", kind.__name__, error)
        raise DamagedError("This history is damaged in the store.", code="damaged") from None
