"""The vectors of recent texts, in this replica's memory.

Computing one takes about as long as fetching it from a store would.
"""

import contextlib
import math
from fnmatch import fnmatchcase

from cachetools import TTLCache

from briskgate.gateway.pooling import Embedding

OVERHEAD_BYTES = 400  # of an entry, beside its vector


class VectorCache:
    """The scope that holds the most gives up room, so no tenant's bulk job evicts another's."""

    def __init__(self, budget: int, ttl_seconds: float) -> None:
        self._budget = budget
        self._ttl_seconds = ttl_seconds
        self._scopes: dict[str, TTLCache[str, Embedding]] = {}
        self.erasures = 0  # so that a request can tell that one came while it ran

    @property
    def is_on(self) -> bool:
        return self._budget > 0

    def get(self, scope: str, key: str) -> Embedding | None:
        return self._scopes[scope].get(key) if scope in self._scopes else None

    def put(self, scope: str, embeddings: dict[str, Embedding]) -> None:
        if scope not in self._scopes:
            self._scopes[scope] = TTLCache(math.inf, self._ttl_seconds, getsizeof=_size_of)
        self._scopes[scope].update(embeddings)
        sizes = {name: each.currsize for name, each in self._scopes.items()}
        excess = sum(sizes.values()) - self._budget
        while excess > 0:
            largest = max(sizes, key=sizes.__getitem__)
            with contextlib.suppress(KeyError):  # all of its entries have just expired
                self._scopes[largest].popitem()
            left = self._scopes[largest].currsize
            excess -= sizes[largest] - left
            sizes[largest] = left

    def forget(self, pattern: str) -> None:
        self.erasures += 1
        self._scopes = {k: v for k, v in self._scopes.items() if not fnmatchcase(k, pattern)}


def _size_of(embedding: Embedding) -> int:
    return len(embedding.vector) + OVERHEAD_BYTES
