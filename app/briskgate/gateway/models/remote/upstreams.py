"""The upstreams of one model."""

import asyncio
import time
from functools import partial

from briskgate.errors import OverloadedError, UnavailableError
from briskgate.gateway.models.remote.hedging import Hedging
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.settings import ModelEntry
from briskgate.telemetry.gauges import Gauges
from briskgate.telemetry.metrics import Metrics

PATIENCE_SECONDS = 2  # a longer Retry-After is passed on to the client
SILENT_SECONDS = 10  # of a health check, after which others take all of an upstream's requests
OUTCOMES = ("ok", "refused", "failed", "lost", "abandoned")


class Upstreams:
    def __init__(self, entry: ModelEntry, metrics: Metrics, gauges: Gauges) -> None:
        self.name = entry.served_name
        self.silence_seconds = entry.step_timeout
        self.max_context = entry.max_context
        self.members = [Upstream(each, entry, at) for at, each in enumerate(entry.upstreams)]
        self.issuers: dict[str, list[str]] = {}  # by dialect
        self.passed_over = metrics.passed_over
        self.hedging = Hedging(entry.hedge_after_ms) if entry.hedge_after_ms else None
        self.hedges_sent = metrics.hedges_sent.labels(self.name)
        self.hedges_won = metrics.hedges_won.labels(self.name)
        self._attempts = metrics.upstream_requests
        for each in self.members:
            self.issuers.setdefault(each.provider.dialect, []).append(each.issuer)
            self._attempts.declare((self.name,), (each.url,), OUTCOMES)
            gauges.add(metrics.upstream_up, partial(self.is_in_use, each), self.name, each.url)

    @property
    def healthy(self) -> list[Upstream]:
        """Silence that is within its time never takes the last one out of use."""
        return self.answering or [each for each in self.members if each.health.is_up]

    @property
    def answering(self) -> list[Upstream]:
        return [
            each
            for each in self.members
            if each.health.is_up and each.health.silent_seconds < SILENT_SECONDS
        ]

    @property
    def usual_wait(self) -> float:
        """For a first token, from the fastest. 0 if none has been timed."""
        return min(filter(None, (each.first_token for each in self.members)), default=0)

    def is_in_use(self, upstream: Upstream) -> bool:
        return upstream in self.healthy

    def available(self) -> list[Upstream]:
        now = time.monotonic()
        return [each for each in self.healthy if each.cooldown_until <= now]

    async def wait_out_cooldown(self) -> None:
        if 0 < (seconds := self._cooldown_seconds()) <= PATIENCE_SECONDS:
            await asyncio.sleep(seconds + 0.005)

    def count(self, upstream: Upstream, outcome: str) -> None:
        self._attempts.labels(self.name, upstream.url, outcome).inc()

    def refusal(self, cause: str = "") -> OverloadedError | UnavailableError:
        if (seconds := self._cooldown_seconds()) > 0:
            message = f"The upstreams of {self.name} are busy."
            return OverloadedError(message, code="upstream_busy", retry_seconds=seconds)
        causes = [cause, *(each.health.cause for each in self.members if not each.health.is_up)]
        last = next((f" The last said: {each}." for each in causes if each), "")
        return UnavailableError(f"No upstream of {self.name} can answer.{last}", code="no_upstream")

    async def start(self) -> None:
        await asyncio.gather(*(each.health.start() for each in self.members))

    async def close(self) -> None:
        for each in self.members:
            await each.health.close()
            await each.connection.close()

    def _cooldown_seconds(self) -> float:
        return min((each.cooldown_until for each in self.healthy), default=0) - time.monotonic()
