"""What the rest of Briskgate may expect of a store, whichever kind it is."""

from collections.abc import Mapping, Sequence
from typing import Protocol

HEAD = "head"
READ_BYTES = 2**20


class StoreError(Exception):
    """The store refused a call. The message is safe to log."""


class StoreDownError(StoreError):
    """The store is out of reach, or took too long."""


class StoreDamagedError(StoreError):
    """The store's file is not as it was written."""


class Cache(Protocol):
    """Holds at most its budget in bytes of values, dropping those nearest to expiry first."""

    kind: str

    async def get(self, key: str) -> bytes | None: ...

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def scan(self, after: float, count: int) -> list[tuple[float, str, bytes | None]]:
        """The first entries that expire after a time, and so were written after those that do not.

        Each is its expiry, on the store's own clock, its key, and its value unless that has gone.
        """

    async def put(self, key: str, value: bytes) -> None: ...

    async def drop(self, keys: Sequence[str]) -> None: ...

    async def purge(self, pattern: str) -> int:
        """Drop the keys that match, where `*` is any text. Returns how many."""

    async def close(self) -> None: ...


class Archive(Protocol):
    """Documents of named fields. One goes only when it is deleted, or long after its last write.

    Each has a HEAD field, which every write replaces with a value that it never had before.
    A key is `TENANT:NAME`.
    """

    kind: str

    async def start(self) -> None: ...

    async def read(self, key: str, fields: Sequence[str]) -> list[bytes | None]:
        """The values of the first fields, ending with the one that takes them past READ_BYTES."""

    async def write(
        self, key: str, head: bytes | None, changes: Mapping[str, bytes | None]
    ) -> bool:
        """Make all the changes if the document still has this head, else none.

        None stands for absence: it removes a field, and in place of HEAD the whole document.
        A write that only removes is made even if the store is full.
        """

    async def usage(self, tenant: str) -> int:
        """The bytes of its fields' names and values. Only for an archive opened to count them."""

    async def close(self) -> None: ...
