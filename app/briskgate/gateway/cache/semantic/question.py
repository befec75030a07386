"""A question as the semantic cache keeps it, and the test of whether two are the same."""

import math
import struct
from typing import NamedTuple, Self

import msgspec

from briskgate.gateway.cache.semantic.guards import objection
from briskgate.gateway.cache.semantic.wording import Wording
from briskgate.gateway.pooling import Vector, floats, with_unit_length

SIGN_DIGITS = bytes(b"01"[byte >> 7] for byte in range(256))
# These two were fitted on the training questions of Banking77. Score a change on other questions.
TERMS_PER_CROWDING = 800  # where 1% of the cache are neighbours, 8 terms earn the whole room
LEAST_ROOM = 0.25


class Question(msgspec.Struct, frozen=True, array_like=True):
    context: str  # a digest of all the rest of its request
    wording: Wording
    encoder: str  # its fingerprint
    vector: bytes  # of unit length, as little-endian float16

    @classmethod
    def of(cls, context: str, wording: Wording, encoder: str, vector: Vector) -> Self:
        values = floats(with_unit_length(vector))
        return cls(context, wording, encoder, struct.pack(f"<{len(values)}e", *values))

    @property
    def signs(self) -> int:
        """A bit for each dimension. The share of bits in which two differ is about their angle."""
        return int(self.vector[1::2].translate(SIGN_DIGITS), 2)

    @property
    def values(self) -> tuple[float, ...]:
        return struct.unpack(f"<{len(self.vector) // 2}e", self.vector)


class Match(NamedTuple):
    key: str
    similarity: float
    objection: str | None  # the guard that ruled it out, if one did


def rank_matches(
    question: Question, earlier: dict[str, Question], threshold: float, crowding: float
) -> list[Match]:
    """Those that are as near as the threshold, the nearest first. `earlier` is by reply key."""
    matches = []
    values = question.values
    for key, other in earlier.items():
        if (other.context, other.encoder) != (question.context, question.encoder):
            continue
        similarity = 1 - math.dist(values, other.values) ** 2 / 2  # the cosine, for unit lengths
        if similarity >= threshold:
            room = (1 - threshold) * _room(question.wording, other.wording, crowding)
            why = "crowded" if 1 - similarity > room else objection(question.wording, other.wording)
            matches.append(Match(key, similarity, why))
    return sorted(matches, key=lambda match: -match.similarity)


def _room(one: Wording, other: Wording, crowding: float) -> float:
    """How much of the span from the threshold to a cosine of 1 is open to this pair.

    Where many different questions lie close together, a small distance already separates two
    intents. And a short question says too little to tell them apart.
    """
    if one.terms == other.terms:
        return 1
    terms = min(len(one.terms), len(other.terms))
    return min(1, max(LEAST_ROOM, math.sqrt(terms / (TERMS_PER_CROWDING * crowding))))
