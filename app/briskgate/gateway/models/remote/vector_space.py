"""Which of a model's upstreams give vectors that can be compared with those of its first."""

import asyncio
import logging
import math
import time
from functools import partial
from operator import mul

import msgspec

from briskgate.gateway.models.remote.attempt import JsonAttempt
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.pooling import read_embeddings
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.gateway.pooling import Vector, floats, with_unit_length
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

SAMPLE = "The quick brown fox jumps over the lazy dog."
SAMPLE_SECONDS = 5  # for an answer, and between tries
LEAST_COSINE = 0.98  # leaves room for the same weights at another precision


class VectorSpace:
    """An upstream is taken to run the first's model if it has the same name for it, and lists no
    other weights. Any other must first give the same vector for a sample text."""

    def __init__(self, members: list[Upstream]) -> None:
        self._members = members
        self._samples: dict[tuple[Upstream, str], Vector] = {}  # by upstream and listed weights
        self._alike: dict[tuple[Vector, Vector], bool] = {}
        self._sampling: asyncio.Task[None] | None = None
        self._sampled_at = -math.inf

    async def upstreams(self) -> list[Upstream]:
        first, *others = self._members
        if not (unlike := [each for each in others if not _is_named_alike(first, each)]):
            return self._members
        unsampled = [each for each in (first, *unlike) if not self._sample_of(each)]
        is_due = time.monotonic() > self._sampled_at + SAMPLE_SECONDS
        if unsampled and is_due and (not self._sampling or self._sampling.done()):
            self._sampling = asyncio.create_task(self._sample_all(unsampled))
        if self._sampling and self._sampled_at < 0:  # only the first round is waited for
            await asyncio.wait([self._sampling])
        return [each for each in self._members if each not in unlike or self._agrees(each)]

    async def close(self) -> None:
        await cancel_all([self._sampling])

    def _sample_of(self, upstream: Upstream) -> Vector | None:
        return self._samples.get((upstream, upstream.listing.weights))

    def _agrees(self, upstream: Upstream) -> bool:
        first = self._members[0]
        if not ((ours := self._sample_of(first)) and (theirs := self._sample_of(upstream))):
            return False
        if (ours, theirs) not in self._alike:
            cosine = sum(map(mul, floats(ours), floats(theirs)))
            self._alike[ours, theirs] = len(ours) == len(theirs) and cosine >= LEAST_COSINE
            if not self._alike[ours, theirs]:
                log.error(
                    "%s gets no embeddings, since its vectors are not those of %s",
                    *(upstream.url, first.url),
                )
        return self._alike[ours, theirs]

    async def _sample_all(self, upstreams: list[Upstream]) -> None:
        await asyncio.gather(*(self._sample(each) for each in upstreams if each.health.is_up))
        self._sampled_at = time.monotonic()

    async def _sample(self, upstream: Upstream) -> None:
        key = (upstream, upstream.listing.weights)
        provider = upstream.provider
        if not (call := provider.pooling("embeddings", {"input": [SAMPLE]})):
            return
        attempt = JsonAttempt(partial(read_embeddings, [SAMPLE], provider), SAMPLE_SECONDS)
        try:
            await attempt.run(
                provider, upstream.connection, call[0], msgspec.json.encode(call[1]), {}
            )
        except AttemptError as failure:
            log.warning("The vectors of %s cannot be compared yet: %s", upstream.url, failure)
        else:
            self._samples[key] = with_unit_length(attempt.result[0].vector)


def _is_named_alike(one: Upstream, other: Upstream) -> bool:
    weights = {each.listing.weights for each in (one, other)} - {""}
    return one.model == other.model and len(weights) < 2
