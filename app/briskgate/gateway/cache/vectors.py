"""The vectors of recent texts, in this replica's memory.

Computing one takes about as long as fetching it from a store would.
"""

import time
from collections import OrderedDict
from fnmatch import fnmatchcase

from briskgate.gateway.pooling import Embedding

OVERHEAD_BYTES = 400  # of an entry, beside its vector


class _Shelf:
    """One scope's entries, each with its expiry. The least recently used is first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, tuple[Embedding, float]] = OrderedDict()
        self.size = 0


class VectorCache:
    """The scope that holds the most gives up room, so no tenant's bulk job evicts another's."""

    def __init__(self, budget: int, ttl_seconds: float) -> None:
        self._budget = budget
        self._ttl_seconds = ttl_seconds
        self._shelves: dict[str, _Shelf] = {}
        self._size = 0
        self.erasures = 0  # so that a request can tell that one came while it ran

    @property
    def is_on(self) -> bool:
        return self._budget > 0

    def get(self, scope: str, key: str) -> Embedding | None:
        if not ((shelf := self._shelves.get(scope)) and (entry := shelf.entries.get(key))):
            return None
        embedding, expiry = entry
        if time.monotonic() > expiry:
            self._remove(shelf, key)
            return None
        shelf.entries.move_to_end(key)
        return embedding

    def put(self, scope: str, embeddings: dict[str, Embedding]) -> None:
        shelf = self._shelves.setdefault(scope, _Shelf())
        expiry = time.monotonic() + self._ttl_seconds
        for key, embedding in embeddings.items():
            if key in shelf.entries:
                self._remove(shelf, key)
            shelf.entries[key] = (embedding, expiry)
            self._count(shelf, _size_of(embedding))
        while self._size > self._budget:
            largest = max(self._shelves.values(), key=lambda each: each.size)
            self._remove(largest, next(iter(largest.entries)))

    def forget(self, pattern: str) -> None:
        self.erasures += 1
        for scope in [scope for scope in self._shelves if fnmatchcase(scope, pattern)]:
            self._size -= self._shelves.pop(scope).size

    def _remove(self, shelf: _Shelf, key: str) -> None:
        embedding, _ = shelf.entries.pop(key)
        self._count(shelf, -_size_of(embedding))

    def _count(self, shelf: _Shelf, size: int) -> None:
        shelf.size += size
        self._size += size


def _size_of(embedding: Embedding) -> int:
    return len(embedding.vector) + OVERHEAD_BYTES
