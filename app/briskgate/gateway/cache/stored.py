"""Values in a cache's store. A store that fails makes a read miss, and loses a write."""

import zlib
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import msgspec

from briskgate.store.breaker import Breaker
from briskgate.store.contracts import Cache, StoreError
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed

MAX_ENTRY_BYTES = 2**20
MAX_PENDING_WRITES = 256
DROPPED_AT_ONCE = 1000
Value = TypeVar("Value")
Result = TypeVar("Result")


class _Entry(msgspec.Struct, array_like=True):
    checksum: int  # of the key and the content. SQLite does not notice changed bytes
    content: msgspec.Raw


_entry_decoder = msgspec.msgpack.Decoder(_Entry)


class Page(NamedTuple, Generic[Value]):
    values: dict[str, Value]
    cursor: float
    is_full: bool


class StoredValues(Generic[Value]):
    def __init__(self, store: Cache, kind: type[Value], name: str, metrics: Metrics) -> None:
        self.kind = store.kind
        self._store = store
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._breaker = Breaker(partial(store.get, "probe"), name)
        self._errors = metrics.store_errors
        self._pending_writes = 0

    @property
    def is_healthy(self) -> bool:
        return self._breaker.is_healthy

    @property
    def is_backlogged(self) -> bool:
        return self._pending_writes >= MAX_PENDING_WRITES

    async def get(self, key: str) -> Value | None:
        return (await self.get_many([key]) or {}).get(key)

    async def get_many(self, keys: list[str]) -> dict[str, Value] | None:
        """Those that it has, or None if the store cannot say."""
        with Timed("store"):
            values = await self._read(partial(self._store.get_many, keys))
        return None if values is None else self._decode(zip(keys, values, strict=True))

    async def scan(self, cursor: float, count: int) -> Page[Value]:
        """What has been written since the cursor, which starts at 0."""
        entries = await self._read(partial(self._store.scan, cursor, count)) or []
        values = self._decode((key, value) for _, key, value in entries)
        return Page(values, entries[-1][0] if entries else cursor, len(entries) == count)

    async def put(self, key: str, content: Value, tags: Collection[str] = ()) -> None:
        if not self.is_healthy:
            return
        if self.is_backlogged:
            self._errors.labels("backlog").inc()
            return
        try:
            encoded = msgspec.msgpack.encode(content)
        except OverflowError:  # an upstream's JSON can hold any number
            return
        if len(encoded) > MAX_ENTRY_BYTES:
            return
        value = msgspec.msgpack.encode(_Entry(_checksum(key, encoded), msgspec.Raw(encoded)))
        await self._write(partial(self._store.put, key, value, tags))

    async def tag(self, key: str, tags: Collection[str]) -> None:
        if self.is_healthy:
            await self._write(partial(self._store.tag, key, tags))

    async def tagged(self, tag: str) -> list[str]:
        """Some of the keys under it. This and the next three raise StoreError."""
        return await self._store.tagged(tag, DROPPED_AT_ONCE)

    async def untag(self, tag: str, keys: list[str]) -> None:
        await self._store.untag(tag, keys)

    async def drop(self, keys: list[str]) -> int:
        dropped = 0
        try:
            with self._breaker.guard():
                for first in range(0, len(keys), DROPPED_AT_ONCE):
                    dropped += await self._store.drop(keys[first : first + DROPPED_AT_ONCE])
        except StoreError:
            self._errors.labels("write").inc()
            raise
        return dropped

    async def purge(self, pattern: str) -> int:
        return await self._store.purge(pattern)

    async def close(self) -> None:
        await self._breaker.close()

    async def _write(self, write: Callable[[], Awaitable[None]]) -> None:
        self._pending_writes += 1
        try:
            with self._breaker.guard():
                await write()
        except StoreError:
            self._errors.labels("write").inc()
        finally:
            self._pending_writes -= 1

    async def _read(self, read: Callable[[], Awaitable[Result]]) -> Result | None:
        if not self.is_healthy:
            return None
        try:
            with self._breaker.guard():
                return await read()
        except StoreError:
            self._errors.labels("read").inc()
        return None

    def _decode(self, values: Iterable[tuple[str, bytes | None]]) -> dict[str, Value]:
        decoded = {}
        for key, value in values:
            try:
                if value:
                    decoded[key] = self._decoder.decode(_checked(key, value))
            except ValueError:
                self._errors.labels("decode").inc()
        return decoded


def _checked(key: str, value: bytes) -> msgspec.Raw:
    entry = _entry_decoder.decode(value)
    if entry.checksum != _checksum(key, bytes(entry.content)):
        raise ValueError("the checksum does not match")
    return entry.content


def _checksum(key: str, encoded: bytes) -> int:
    return zlib.crc32(encoded, zlib.crc32(key.encode()))
