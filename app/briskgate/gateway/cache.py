"""The response cache. A store that fails makes it miss, and never fails a reply."""

import asyncio
import logging

import msgspec

from briskgate.gateway.events import Completion
from briskgate.store.store import Store, StoreError
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

MAX_ENTRY_BYTES = 2**20
MAX_PENDING_WRITES = 64

_decoder = msgspec.msgpack.Decoder(Completion)


class ResponseCache:
    def __init__(self, store: Store, ttl_seconds: float, metrics: Metrics) -> None:
        self.store, self.is_healthy = store, True
        self._ttl_seconds, self._errors = ttl_seconds, metrics.store_errors
        self._pending: dict[str, tuple[bytes, asyncio.Task[None]]] = {}

    async def get(self, key: str) -> Completion | None:
        if key in self._pending:  # so that a repeat sent at once still hits
            return _decoder.decode(self._pending[key][0])
        try:
            value = await self.store.get(key)
            self._note_success()
            return _decoder.decode(value) if value else None
        except StoreError as error:
            self._note_failure("read", error)
        except msgspec.DecodeError:
            self._errors.labels("decode").inc()
        return None

    def put(self, key: str, completion: Completion) -> None:
        """Returns at once; the write follows in the background."""
        value = msgspec.msgpack.encode(completion)
        if len(value) > MAX_ENTRY_BYTES or key in self._pending:
            return
        if len(self._pending) == MAX_PENDING_WRITES:
            self._errors.labels("backlog").inc()
            return
        self._pending[key] = value, asyncio.create_task(self._write(key, value))

    async def close(self) -> None:
        await asyncio.gather(*(task for _, task in self._pending.values()))
        await self.store.close()

    async def _write(self, key: str, value: bytes) -> None:
        try:
            await self.store.put(key, value, self._ttl_seconds)
            self._note_success()
        except StoreError as error:
            self._note_failure("write", error)
        finally:
            del self._pending[key]

    def _note_failure(self, operation: str, error: StoreError) -> None:
        self._errors.labels(operation).inc()
        if self.is_healthy:
            log.warning("Replies go uncached until the store is back. %s", error)
        self.is_healthy = False

    def _note_success(self) -> None:
        if not self.is_healthy:
            log.info("The store is back")
        self.is_healthy = True
