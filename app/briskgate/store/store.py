"""The contract that both stores keep."""

from typing import Protocol


class StoreError(Exception):
    """The store failed or took too long. The message is safe to log."""


class Store(Protocol):
    """Holds at most its budget in bytes of values, dropping those nearest to expiry first."""

    kind: str

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes, ttl_seconds: float) -> None: ...

    async def close(self) -> None: ...
