"""What the rest of Briskgate may expect of a store, whichever kind it is."""

from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from briskgate.store.ledger import Ledger

HEAD = "head"
READ_BYTES = 2**20
MOST_COUNTED = 1000
BRIEF = "~"  # starts the subject of a notice that need not last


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

    async def put(self, key: str, value: bytes, tags: Collection[str] = ()) -> None:
        """The entry and its tags are written together, or not at all."""

    async def drop(self, keys: Sequence[str]) -> int:
        """Returns how many there were."""

    async def tag(self, key: str, tags: Collection[str]) -> None:
        """Notes a key under each tag, for as long as an entry lasts."""

    async def tagged(self, tag: str, count: int) -> list[str]:
        """Some of the keys under a tag."""

    async def untag(self, tag: str, keys: Sequence[str]) -> None: ...

    async def purge(self, pattern: str) -> int:
        """Drop the keys that match, where `*` is any text. Returns how many."""

    async def close(self) -> None: ...


class BlockStore(Protocol):
    """For the context cache. It keeps to its budget by dropping what was used longest ago."""

    kind: str
    budget: int

    async def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def put_many(self, entries: Mapping[str, bytes]) -> None: ...

    async def touch(self, keys: Sequence[str]) -> list[int]:
        """Renew these so that each outlasts those after it. Returns the indices of the missing."""

    async def drop(self, keys: Sequence[str]) -> int: ...

    async def purge(self, pattern: str) -> int: ...

    async def close(self) -> None: ...


class Labels(NamedTuple):
    """What a document can be found by, within its tenant."""

    place: str  # orders the documents of a label. It has no space
    names: frozenset[str]  # nor have they


Labeler = Callable[[bytes], Labels | None]  # from a head


class Found(NamedTuple):
    place: str
    name: str  # of the document


class Document(NamedTuple):
    key: str
    expires: float | None  # in Unix time
    fields: dict[str, bytes]


class Archive(Protocol):
    """Documents of named fields. One goes only when it is deleted, or long after its last write.

    Each has a HEAD field, which every write replaces with a value that it never had before.
    A key is `TENANT:NAME`.
    """

    kind: str

    @property
    def ledger(self) -> Ledger:
        """In the same store."""

    @property
    def notices(self) -> "Notices":
        """Likewise."""

    async def start(self) -> None:
        """Begins its upkeep, and the migration of what an older release wrote, if that is due."""

    async def read(self, key: str, fields: Sequence[str]) -> list[bytes | None]:
        """The values of the first fields, ending with the one that takes them past READ_BYTES."""

    async def write(
        self, key: str, head: bytes | None, changes: Mapping[str, bytes | None]
    ) -> bool:
        """Make all the changes if the document still has this head, else none.

        None stands for absence: it removes a field, and in place of HEAD the whole document.
        A write that only removes is made even if the store is full.
        """

    async def count_bytes(self) -> None:
        """Keeps a count of them from now on."""

    async def stored_bytes(self, tenant: str) -> int:
        """Of its fields' names and values. Only after `count_bytes`."""

    async def labelled(self) -> None:
        """Returns once the documents that were there before it had labels have theirs."""

    async def find(
        self, tenant: str, label: str, after: Found | None, count: int, *, descending: bool
    ) -> list[Found]:
        """All that have the label, in order, and perhaps some that have lost it or have gone."""

    async def count(self, tenant: str, label: str) -> int:
        """About how many have it, up to MOST_COUNTED."""

    def export(self) -> AsyncGenerator[Document, None]:
        """Each document as it was at one moment, and each that lasts throughout."""

    async def existing(self, keys: Sequence[str]) -> list[str]: ...

    async def replace(self, documents: Sequence[Document]) -> None:
        """Writes each whole or not at all, over any that has its key."""

    async def close(self) -> None: ...


class Notices(Protocol):
    """The latest mark of each subject. A mark is about the store's time in microseconds, and is
    higher than all before it."""

    never_waits: bool  # for a read

    async def post(self, subjects: Sequence[str], brief_seconds: float) -> int:
        """Gives them all one new mark. BRIEF subjects that are older than that may go."""

    async def after(self, mark: int) -> list[tuple[str, int]]:
        """Each subject that has a higher mark, and that mark, lowest first."""
