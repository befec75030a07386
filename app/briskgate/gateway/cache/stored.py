"""Replies in the cache's store. A store that fails makes it miss, and never fails a request."""

import zlib
from functools import partial

import msgspec

from briskgate.gateway.events import Completion
from briskgate.store.breaker import Breaker
from briskgate.store.contracts import Cache, StoreError
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed

MAX_ENTRY_BYTES = 2**20
MAX_PENDING_WRITES = 256
DROPPED_AT_ONCE = 1000


class _Entry(msgspec.Struct, array_like=True):
    checksum: int  # of the key and the completion. SQLite does not notice changed bytes
    completion: msgspec.Raw


_entry_decoder = msgspec.msgpack.Decoder(_Entry)
_completion_decoder = msgspec.msgpack.Decoder(Completion)


class StoredReplies:
    def __init__(self, store: Cache, metrics: Metrics) -> None:
        self.kind = store.kind
        self._store = store
        self._breaker = Breaker(partial(store.get, "probe"), "response cache")
        self._errors = metrics.store_errors
        self._pending_writes = 0

    @property
    def is_healthy(self) -> bool:
        return self._breaker.is_healthy

    async def get(self, key: str) -> Completion | None:
        if not self.is_healthy:
            return None
        try:
            with Timed("store"), self._breaker.guard():
                value = await self._store.get(key)
            return _decode(key, value) if value else None
        except StoreError:
            self._errors.labels("read").inc()
        except ValueError:
            self._errors.labels("decode").inc()
        return None

    async def put(self, key: str, completion: Completion) -> None:
        if not self.is_healthy:
            return
        try:
            encoded = msgspec.msgpack.encode(completion)
        except OverflowError:  # an upstream's JSON can hold any number
            return
        if len(encoded) > MAX_ENTRY_BYTES:
            return
        value = msgspec.msgpack.encode(_Entry(_checksum(key, encoded), msgspec.Raw(encoded)))
        if self._pending_writes == MAX_PENDING_WRITES:
            self._errors.labels("backlog").inc()
            return
        self._pending_writes += 1
        try:
            with self._breaker.guard():
                await self._store.put(key, value)
        except StoreError:
            self._errors.labels("write").inc()
        finally:
            self._pending_writes -= 1

    async def drop(self, keys: list[str]) -> None:
        """If the store is down, they are left to expire."""
        try:
            with self._breaker.guard():
                for first in range(0, len(keys), DROPPED_AT_ONCE):
                    await self._store.drop(keys[first : first + DROPPED_AT_ONCE])
        except StoreError:
            self._errors.labels("write").inc()

    async def purge(self, pattern: str) -> int:
        """Raises StoreError, since its caller must know if the replies are still there."""
        return await self._store.purge(pattern)

    async def close(self) -> None:
        await self._breaker.close()


def _decode(key: str, value: bytes) -> Completion:
    entry = _entry_decoder.decode(value)
    if entry.checksum != _checksum(key, bytes(entry.completion)):
        raise ValueError("the checksum does not match")
    return _completion_decoder.decode(entry.completion)


def _checksum(key: str, encoded: bytes) -> int:
    return zlib.crc32(encoded, zlib.crc32(key.encode()))
