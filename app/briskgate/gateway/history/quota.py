"""The most history that each tenant may store."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from briskgate.errors import OverloadedError
from briskgate.settings.schema import MEGABYTE


class Quota:
    def __init__(self, stored_bytes: Callable[[str], Awaitable[int]]) -> None:
        self.megabytes: Mapping[str, int] = {}  # by tenant, where "" is any other
        self._stored_bytes = stored_bytes
        self._being_written: Counter[str] = Counter()

    async def require_room(self, tenant: str, size: int) -> None:
        if not (megabytes := self.megabytes.get(tenant, self.megabytes.get(""))):
            return
        stored = await self._stored_bytes(tenant)
        if stored + self._being_written[tenant] + size > megabytes * MEGABYTE:
            raise OverloadedError(
                f"This would pass the quota of {megabytes:,} MB of stored history. Delete some "
                "conversations or responses, or send store: false.",
                code="insufficient_quota",
                forbid_retry=True,
            )

    @asynccontextmanager
    async def reserve(self, tenant: str, size: int, *, may_overdraw: bool) -> AsyncIterator[None]:
        """Holds room for a write, so that writes at one time cannot all take the last of it."""
        await self.require_room(tenant, 0 if may_overdraw else size)
        self._being_written[tenant] += size
        try:
            yield
        finally:
            self._being_written[tenant] -= size
