"""Reads and changes the documents that hold history."""

import asyncio
import contextlib
import logging
import random
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from itertools import islice
from typing import NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from briskgate.errors import ConflictError, DamagedError, NotFoundError, UnavailableError
from briskgate.fairness import FairSemaphore
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.erasures import Erasures
from briskgate.gateway.cache.responses import ResponseCache
from briskgate.gateway.history.older_items import read_older_item
from briskgate.gateway.history.quota import Quota
from briskgate.gateway.history.records import FORMAT, Head, Item
from briskgate.gateway.history.transaction import Transaction
from briskgate.gateway.in_flight import BytesInFlight
from briskgate.gateway.offload import is_large, offload
from briskgate.store.contracts import HEAD, Archive, StoreDownError, StoreError
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed, current_trace

log = logging.getLogger(__name__)

FIRST_PAGE = 64  # items read at once. Each later page is twice the last,
LARGEST_PAGE = 1024  # up to this
ATTEMPTS = 50
Result = TypeVar("Result")
Fields = dict[str, bytes | None]


class HistoryStore:
    """The histories of all tenants."""

    def __init__(
        self,
        archive: Archive,
        cache: ResponseCache,
        erasures: Erasures,
        in_flight: BytesInFlight,
        metrics: Metrics,
    ) -> None:
        self.archive = archive
        self.is_healthy = True
        self.in_flight = in_flight
        self.quota = Quota(lambda tenant: self.checked(archive.stored_bytes(tenant)))
        self._large_writes = FairSemaphore(1)
        self._cache = cache
        self._erasures = erasures
        self._errors = metrics.store_errors

    def of(self, tenant: str, person: str | None = None) -> "Histories":
        return Histories(self, tenant, person)

    async def write(self, tenant: str, key: str, head: bytes | None, fields: Fields) -> bool:
        """A store makes one write at a time, so tenants take turns at the large ones."""
        async with self._large_writes.turn(tenant) if is_large() else contextlib.nullcontext():
            return await self.checked(self.archive.write(key, head, fields), is_write=True)

    async def forget_copies(self, tenant: str, cache_keys: list[str] | None) -> None:
        """Erases the cached replies of deleted history, and all that replicas hold of the tenant's.

        With None for the keys, all of the tenant's cached replies go.
        """
        with contextlib.suppress(StoreError):  # they are left to expire
            if cache_keys is None:
                await self._cache.purge(keys.pattern(tenant, None))
            else:
                await self._cache.forget(cache_keys)
        await self._erasures.post_copies(tenant)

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


class Histories(NamedTuple):
    """A tenant's. With a person, only those that are theirs: any other seems not to exist."""

    store: HistoryStore
    tenant: str
    person: str | None

    async def open(self, id_: str) -> "History":
        """Its head is None if it does not exist."""
        history = History(self, id_)
        await history.load()
        return history


class History:
    """One document of the archive. records.py describes its fields."""

    def __init__(self, histories: Histories, id_: str) -> None:
        store, tenant, self._person = histories
        self.id = id_
        self.is_head_damaged = False  # then it can only be erased
        self.is_anothers = False  # then it has no fields, and cannot be written
        self._key = f"{tenant}:{id_}"
        self._store = store
        self._tenant = tenant
        self._head: Head | None = None
        self._stored_head: bytes | None = None

    @property
    def head(self) -> Head | None:
        if self.is_head_damaged:
            raise damaged("This history")
        return self._head

    async def load(self) -> None:
        self.is_anothers = False
        (stored,) = await self._read([HEAD])
        versioned = _decode(stored, _Versioned) if stored else None
        if versioned and versioned.format > FORMAT:
            raise UnavailableError(
                f"This history has format {versioned.format}, and this replica reads {FORMAT}.",
                code="newer_format",
            )
        self._stored_head = stored
        self._head = _decode(stored, Head) if stored and versioned else None
        if stored and self._person and not (self._head and self._head.belongs_to(self._person)):
            self.is_anothers = True
            self._head = None
        self.is_head_damaged = stored is not None and not (self._head or self.is_anothers)

    async def has(self, field: str) -> bool:
        return await self._read([field]) != [None]

    async def get(self, field: str, kind: type[Result]) -> Result | None:
        (value,) = await self._read([field])
        if value is None:
            return None
        if (record := await offload(_decode, value, kind)) is None:
            raise damaged("A record of this history")
        return record

    async def position_of(self, item_id: str) -> int | None:
        return await self.get(f"at:{item_id}", int)

    async def items(self, positions: Iterable[int]) -> AsyncIterator[tuple[int, Item]]:
        """Those that have not been deleted. The request is taken to keep them."""
        async for position, item in self.scan(positions):
            if not item:
                raise damaged(f"Item {position + 1} of this history")
            self._store.in_flight.take(item.size)
            yield position, item

    async def scan(self, positions: Iterable[int]) -> AsyncIterator[tuple[int, Item | None]]:
        """Like `items`, with None for a damaged one. Other requests run between pages."""
        remaining = iter(positions)
        page = list(islice(remaining, FIRST_PAGE))
        while page:
            values = await self._read(list(map(str, page)))  # fewer, if they are large
            for position, value in zip(page, values, strict=False):
                if value is not None:
                    yield position, _decode(value, Item)
            page = page[len(values) :]
            page += islice(remaining, max(0, min(2 * len(values), LARGEST_PAGE) - len(page)))
            if page:
                await asyncio.sleep(0)

    async def update(
        self, change: Callable[[Transaction], Awaitable[None]], *, may_overdraw: bool = False
    ) -> None:
        """If another writer gets in first, `change` is called again on what that one left.

        With `may_overdraw`, it is made if the tenant has any of its quota left.
        """
        for attempt in range(ATTEMPTS):
            transaction = Transaction(self._head)
            await change(transaction)
            if await self._commit(transaction, may_overdraw=may_overdraw):
                if transaction.deletes:
                    is_known = not transaction.has_unknown_copies
                    await self.forget_copies(transaction.cache_keys if is_known else None)
                return
            await asyncio.sleep(random.uniform(0, 0.002 * attempt))
            await self.load()
        raise ConflictError("Too many calls are changing this history at once.", code="conflict")

    async def erase(self) -> None:
        """Deletes it whole, damaged or not. Its items are read only to find their cached copies."""
        found = Transaction(None)
        scanned = 0  # so that a retry reads only what is new

        async def change(transaction: Transaction) -> None:
            nonlocal scanned
            length = transaction.head.length if transaction.head else 0
            async for _, item in self.scan(range(scanned, length)):
                found.note_copy_of(item)
            scanned = length
            transaction.head = None
            transaction.cache_keys = found.cache_keys
            transaction.has_unknown_copies = found.has_unknown_copies or self.is_head_damaged

        await self.update(change)

    async def require_room(self, size: int) -> None:
        await self._store.quota.require_room(self._tenant, size)

    async def forget_copies(self, cache_keys: list[str] | None) -> None:
        await self._store.forget_copies(self._tenant, cache_keys)

    async def _commit(self, transaction: Transaction, *, may_overdraw: bool) -> bool:
        if self.is_anothers:
            raise NotFoundError("There is no such conversation.", code="conversation_not_found")
        if self.is_head_damaged and transaction.head:
            raise damaged("This history")
        head = transaction.head and replace(transaction.head, revision=secrets.token_hex(8))
        fields, size = await offload(_encode, head, transaction.fields)
        grows = not transaction.deletes and (transaction.fields or not self._head)
        reservation = self._store.quota.reserve(self._tenant, size, may_overdraw=may_overdraw)
        async with reservation if grows else contextlib.nullcontext():
            if not await self._store.write(self._tenant, self._key, self._stored_head, fields):
                return False
        self._head = head
        self._stored_head = fields[HEAD]
        return True

    async def _read(self, fields: list[str]) -> list[bytes | None]:
        if self.is_anothers:
            return [None] * len(fields)
        values = await self._store.checked(self._store.archive.read(self._key, fields))
        current_trace().input_bytes += sum(map(len, filter(None, values)))
        return values


def damaged(what: str) -> DamagedError:
    message = f"{what} is damaged in the store. It can still be deleted."
    return DamagedError(message, code="damaged", forbid_retry=True)


class _Versioned(msgspec.Struct):
    format: int


def _encode(head: Head | None, records: dict[str, object]) -> tuple[Fields, int]:
    """Returns the fields, and their size in bytes."""
    records = (records if head else {}) | {HEAD: head}
    fields = {k: None if v is None else msgspec.json.encode(v) for k, v in records.items()}
    return fields, sum(len(field) + len(value) for field, value in fields.items() if value)


def _decode(value: bytes, kind: type[Result]) -> Result | None:
    """None if it is damaged."""
    try:
        if kind is Item and not value.startswith(b'{"message":'):
            return cast(Result, read_older_item(value))
        return msgspec.json.decode(value, type=kind)
    except (ValueError, RecursionError) as error:  # the first includes bytes that are not UTF-8
        log.error("A stored %s cannot be read: %s", kind.__name__, error)
        return None
