"""Lets tenants take turns at something that only a few can use at once."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class FairSemaphore:
    """It has one place more than a tenant may hold, so no one tenant can keep another waiting.

    A tenant's callers first queue among themselves for its share. The common queue then holds at
    most that share of each tenant, which makes its order a rotation among them.
    """

    def __init__(self, share: int) -> None:
        self._places = asyncio.Semaphore(share + 1)
        self._shares = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(share))

    async def acquire(self, tenant: str) -> None:
        await self._shares[tenant].acquire()
        try:
            await self._places.acquire()
        except asyncio.CancelledError:
            self._shares[tenant].release()
            raise

    def release(self, tenant: str) -> None:
        self._places.release()
        self._shares[tenant].release()

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        await self.acquire(tenant)
        try:
            yield
        finally:
            self.release(tenant)
