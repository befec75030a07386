"""One server, and which of several a request should go to."""

import math
import statistics
import time
from collections import deque

from cachetools import TTLCache

from briskgate.gateway.models.remote.connection import Connection
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.health import Health
from briskgate.gateway.models.remote.listing import Listing
from briskgate.gateway.models.remote.providers import provider_for
from briskgate.hashing import digest
from briskgate.settings import ModelEntry, UpstreamEntry

REMEMBERED_TENANTS = 4096
REFUSAL_SECONDS = 600
TIMINGS = 9
FORGOTTEN_SECONDS = 30  # so that a server that was slow once is tried again
STREAMS_TO_DOUBLE = 32  # so many in flight count as twice the latency, which spreads a burst
# Upstreams within this of the fastest are about as fast: less than a prefix cache can save.
NEAR_FACTOR = 1.5
NEAR_SECONDS = 0.05


class Upstream:
    def __init__(self, entry: UpstreamEntry, model: ModelEntry, place: int = 0) -> None:
        self.place = place  # in its model's list
        self.weight = entry.weight
        self.issuer = digest(entry.url)[:8]  # marks what it signs, wherever that is kept
        self.url = entry.url
        self.model = entry.model or model.model
        self.drop = frozenset(name.casefold() for name in entry.drop)
        self.provider = provider_for(entry, self.model)
        self.connection = Connection(entry, self.provider.credentials)
        self.health = Health(self.provider, self.connection, model.step_timeout, model.task)
        self.streams = 0
        self.cooldown_until = 0.0  # as its Retry-After asked
        # By tenant, since an error can quote a request: the refusals that a changed body got past.
        self.known_refusals: TTLCache[str, tuple[AttemptError, ...]] = TTLCache(
            REMEMBERED_TENANTS, REFUSAL_SECONDS
        )
        self._timings: deque[float] = deque(maxlen=TIMINGS)
        self._timed_at = 0.0

    @property
    def listing(self) -> Listing:
        return self.health.listing

    @property
    def fingerprint(self) -> str:
        """Of all that is set for it, or that it lists, which could change a reply."""
        settings = (self.provider.dialect, self.model, sorted(self.drop))
        return digest(self.connection.fingerprint, settings, self.listing)

    @property
    def latency(self) -> float:
        """Its recent time to a first token, or if that is not known, its distance."""
        return self.first_token or self.health.round_trip

    @property
    def first_token(self) -> float | None:
        if time.monotonic() > self._timed_at + FORGOTTEN_SECONDS:
            self._timings.clear()
        return statistics.median_low(self._timings) if self._timings else None

    def note_first_token(self, seconds: float) -> None:
        self._timings.append(seconds)
        self._timed_at = time.monotonic()


def choose(upstreams: list[Upstream], affinity: str) -> Upstream:
    """By weight, or else among those that are about as fast. The same `affinity` gets the same one,
    on any replica."""
    upstreams = [each for each in upstreams if not each.health.silent_seconds] or upstreams
    if len(upstreams) == 1:
        return upstreams[0]
    if any(each.weight is not None for each in upstreams):
        return max(upstreams, key=lambda each: _weighted_draw(each, affinity))
    timed = {each: seconds for each in upstreams if (seconds := each.first_token)}
    # One that has not been timed is taken to think as fast as the best that has.
    thinking = min((max(0, s - each.health.round_trip) for each, s in timed.items()), default=0)
    costs = {}
    for each in upstreams:
        seconds = timed.get(each, each.health.round_trip + thinking)
        costs[each] = (seconds + NEAR_SECONDS) * (1 + each.streams / STREAMS_TO_DOUBLE)
    least = min(costs.values())
    near = (each for each, cost in costs.items() if cost <= least * NEAR_FACTOR)
    return max(near, key=lambda each: digest(affinity, each.url, each.model))


def _weighted_draw(upstream: Upstream, affinity: str) -> tuple[float, float]:
    """Weighted rendezvous hashing: a change of one weight moves only the chats that it must."""
    uniform = (int(digest(affinity, upstream.url, upstream.model)[:13], 16) + 0.5) / 16**13
    weight = 1 if upstream.weight is None else upstream.weight
    return -weight / math.log(uniform), uniform
