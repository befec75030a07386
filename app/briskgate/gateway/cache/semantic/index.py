"""Finds the few earlier questions that may be near a new one, in a time that has a fixed bound.

Questions are listed under each of their terms. A search reads the lists of the new question's
rarest terms, and compares the signs of the vectors. The index holds only those signs and hashes, so
a question whose stored copy has been deleted can never be matched.
"""

import heapq
import math
import time
from collections import OrderedDict

import msgspec

from briskgate.gateway.cache.semantic.question import Question

MOST_COMPARED = 4096  # for one search
CANDIDATES = 8
ERRORS_ALLOWED = 4  # standard deviations, of the count of differing signs


class _Entry(msgspec.Struct, gc=False, eq=False):
    key: str
    signs: int
    tags: tuple[int, ...]
    size: int
    expiry: float


class QuestionIndex:
    def __init__(self, budget: float, ttl_seconds: float) -> None:
        """It keeps to the store's own bounds: `budget` is in bytes of stored questions."""
        self._budget = budget
        self._ttl_seconds = ttl_seconds
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # oldest first, as each list is
        self._lists: dict[int, list[_Entry]] = {}
        self._size = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: str, question: Question) -> None:
        if key in self._entries:
            return
        size = len(key) + len(msgspec.msgpack.encode(question))
        expiry = time.monotonic() + self._ttl_seconds
        entry = _Entry(key, question.signs, _tags(question), size, expiry)
        self._entries[key] = entry
        self._size += size
        for tag in entry.tags:
            self._lists.setdefault(tag, []).append(entry)
        while self._size > self._budget:
            self.discard(next(iter(self._entries)))

    def discard(self, key: str) -> None:
        if not (entry := self._entries.pop(key, None)):
            return
        self._size -= entry.size
        for tag in entry.tags:
            self._lists[tag].remove(entry)
            if not self._lists[tag]:
                del self._lists[tag]

    def discard_expired(self, most: int) -> None:
        for _ in range(min(most, len(self._entries))):
            oldest = next(iter(self._entries.values()))
            if oldest.expiry > time.monotonic():
                return
            self.discard(oldest.key)

    def candidates(self, question: Question, threshold: float) -> list[str]:
        """Their keys."""
        signs = question.signs
        share = math.acos(threshold) / math.pi
        expected = share * question.dimensions
        limit = expected + ERRORS_ALLOWED * math.sqrt(expected * (1 - share)) + 1
        near: dict[str, int] = {}
        room = MOST_COMPARED
        for entries in sorted((self._lists.get(tag, []) for tag in _tags(question)), key=len):
            for entry in entries[max(0, len(entries) - room) :]:
                if (distance := (entry.signs ^ signs).bit_count()) <= limit:
                    near[entry.key] = distance
            room = max(0, room - len(entries))
        return heapq.nsmallest(CANDIDATES, near, key=near.__getitem__)


def _tags(question: Question) -> tuple[int, ...]:
    terms = question.wording.substance or question.wording.terms
    return tuple({hash((question.context, term)) for term in terms})
