"""Finds the few earlier questions that may be the same as a new one, within a fixed time.

Questions are listed under their terms, so the index can say that there is none before the encoder
has run. It holds only hashes and the signs of vectors, so a question whose stored copy has been
deleted can never be matched.
"""

import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Collection
from itertools import chain, islice

import msgspec

from briskgate.gateway.cache.semantic.guards import essentials
from briskgate.gateway.cache.semantic.question import Question
from briskgate.gateway.cache.semantic.wording import Wording

SHARED_TERMS = 0.6  # of the question that has more
MOST_COMPARED = 2048  # for one search
CANDIDATES = 8
NEIGHBOUR_ANGLE = 0.7  # of the mean angle to earlier questions, since encoders differ in scale
# A small cache says little, so the count starts as if it had seen 2 neighbours among 100.
PRIOR_NEIGHBOURS = 2
PRIOR_QUESTIONS = 100
Tags = frozenset[int]


class Entry(msgspec.Struct, gc=False, eq=False):
    key: str
    signs: int
    tags: tuple[int, ...]
    group: int  # the tag of all that have its context and its encoder
    size: int
    expiry: float


class QuestionIndex:
    def __init__(self, budget: float, ttl_seconds: float) -> None:
        """It keeps to the store's own bounds: `budget` is in bytes of stored questions."""
        self._budget = budget
        self._ttl_seconds = ttl_seconds
        self._entries: OrderedDict[str, Entry] = OrderedDict()  # oldest first, as each list is
        self._lists: dict[int, list[Entry]] = {}
        self._size = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: str, question: Question) -> None:
        if key in self._entries:
            return
        size = len(key) + len(msgspec.msgpack.encode(question))
        expiry = time.monotonic() + self._ttl_seconds
        tags = tuple(tags_of(question.context, question.wording))
        entry = Entry(key, question.signs, tags, _group_of(question), size, expiry)
        self._entries[key] = entry
        self._size += size
        for tag in (entry.group, *entry.tags):
            self._lists.setdefault(tag, []).append(entry)
        while self._size > self._budget:
            self.discard(next(iter(self._entries)))

    def discard(self, key: str) -> None:
        if not (entry := self._entries.pop(key, None)):
            return
        self._size -= entry.size
        for tag in (entry.group, *entry.tags):
            self._lists[tag].remove(entry)
            if not self._lists[tag]:
                del self._lists[tag]

    def discard_expired(self, most: int) -> None:
        for _ in range(min(most, len(self._entries))):
            oldest = next(iter(self._entries.values()))
            if oldest.expiry > time.monotonic():
                return
            self.discard(oldest.key)

    def related(self, tags: Tags) -> list[Entry]:
        """Any that shares enough terms has one of the rarest, so only their lists are read."""
        lists = sorted((self._lists.get(tag, []) for tag in tags), key=len)
        rarest = lists[: len(tags) - math.ceil(SHARED_TERMS * len(tags)) + 1]
        newest_first = chain.from_iterable(map(reversed, rarest))
        found = dict.fromkeys(islice(newest_first, MOST_COMPARED))
        return [entry for entry in found if are_related(tags, entry.tags)]

    def crowding(self, question: Question) -> float:
        """The share of the newest questions in its context that are its neighbours.

        Only misses are stored, so these are questions that were not found to be the same.
        """
        signs = question.signs
        newest = self._lists.get(_group_of(question), [])[-MOST_COMPARED:]
        angles = [(entry.signs ^ signs).bit_count() for entry in newest]
        reach = NEIGHBOUR_ANGLE * sum(angles) / max(1, len(angles))
        neighbours = sum(angle < reach for angle in angles)
        return (neighbours + PRIOR_NEIGHBOURS) / (len(angles) + PRIOR_QUESTIONS)


def tags_of(context: str, wording: Wording) -> Tags:
    """One for each term. Questions share none unless they agree in all that must be the same."""
    fixed = hash((context, *essentials(wording)))
    return frozenset(hash((fixed, term)) for term in wording.substance or [""])


def are_related(tags: Tags, others: Collection[int]) -> bool:
    return len(tags.intersection(others)) >= SHARED_TERMS * max(len(tags), len(others))


def nearest(entries: list[Entry], question: Question) -> list[str]:
    """The keys of those whose signs differ least from its own."""
    signs = question.signs
    best = heapq.nsmallest(CANDIDATES, entries, key=lambda each: (each.signs ^ signs).bit_count())
    return [entry.key for entry in best]


def _group_of(question: Question) -> int:
    return hash((question.context, question.encoder))
