"""A circuit breaker: once a store is found to be down, nobody waits for it until it is back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from briskgate.store.contracts import StoreDownError, StoreError

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5


class Breaker:
    """Recovery is probed in the background, so no request is spent on finding out."""

    def __init__(self, probe: Callable[[], Awaitable[object]], name: str) -> None:
        self._try = probe
        self._name = name
        self._probing: asyncio.Task[None] | None = None
        self._last_refusal = ""

    @property
    def is_healthy(self) -> bool:
        return self._probing is None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Raises StoreError as the calls within it do, and at once while the store is down."""
        if self._probing:
            raise StoreDownError(f"The {self._name} is down")
        try:
            yield
        except StoreDownError as error:
            if not self._probing:
                log.warning("Going on without the %s until it is back. %s", self._name, error)
                self._probing = asyncio.create_task(self._probe())
            raise
        except StoreError as error:  # a full or read-only Redis still answers reads
            if str(error) != self._last_refusal:
                log.warning("The %s refused a call. %s", self._name, error)
            self._last_refusal = str(error)
            raise

    async def close(self) -> None:
        if self._probing:
            self._probing.cancel()
            await asyncio.wait([self._probing])

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            try:
                await self._try()
            except StoreError:
                continue
            log.info("The %s is back", self._name)
            self._probing = None
            return
