"""The upstreams of one model: which to ask, and when to ask another."""

import asyncio
import time
from functools import partial

from briskgate.errors import OverloadedError, UnavailableError
from briskgate.gateway.models.remote.attempt import Attempt, Reader
from briskgate.gateway.models.remote.request_body import EncodedBody
from briskgate.gateway.models.remote.upstream import MAX_FAILURES, Upstream
from briskgate.settings import ModelEntry
from briskgate.telemetry.metrics import Metrics

EXTRA_ATTEMPTS = 1  # beyond one for each upstream
PATIENCE_SECONDS = 2  # a longer Retry-After is passed on to the client
STREAMS_TO_DOUBLE = 32  # so many in flight count as twice the latency, which spreads a burst


class Upstreams:
    def __init__(self, entry: ModelEntry, metrics: Metrics) -> None:
        self.name = entry.served_name
        self._calls = metrics.upstream_requests
        self.members = [Upstream(each, entry.model) for each in entry.upstreams]
        self._silence_seconds = entry.step_timeout
        self._watchers: list[asyncio.Task[None]] = []
        for each in self.members:
            self._calls.declare((self.name,), (each.url,), ("ok", "refused", "failed"))
            metrics.upstream_up.labels(self.name, each.url).set_function(
                partial(getattr, each, "is_healthy")
            )

    @property
    def healthy(self) -> list[Upstream]:
        return [each for each in self.members if each.is_healthy]

    async def start(self) -> None:
        await asyncio.gather(*(each.probe(weight=MAX_FAILURES) for each in self.members))
        # The first round's timings include imports and handshakes.
        await asyncio.gather(*(each.probe() for each in self.healthy))
        self._watchers = [asyncio.create_task(each.watch()) for each in self.members]

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        await asyncio.gather(*(each.close() for each in self.members))

    async def stream(
        self, path: str, body: EncodedBody, headers: dict[str, str], reader: Reader
    ) -> None:
        """Returns once the reader has a whole reply. After its first event nothing is retried."""
        tried: list[Upstream] = []
        headers = headers | {"Content-Type": "application/json"}
        cause = ""
        for _ in range(len(self.members) + EXTRA_ATTEMPTS):
            upstream = await self._choose(tried)
            content = body.for_model(upstream.model)
            attempt = Attempt(upstream, reader, self._silence_seconds)
            try:
                if await attempt.run(path, content, headers):
                    return
            finally:
                self._calls.labels(self.name, upstream.url, attempt.outcome).inc()
                if attempt.outcome == "failed" and upstream not in tried:  # a request counts once
                    upstream.note_failure(attempt.cause)
                elif attempt.outcome == "ok" and attempt.has_answered:
                    upstream.note_success()
            tried.append(upstream)
            cause = f" The last said: {attempt.cause}."
        raise self._refusal(cause)

    async def _choose(self, tried: list[Upstream]) -> Upstream:
        wait = min((each.rests_until for each in self.healthy), default=0) - time.monotonic()
        if 0 < wait <= PATIENCE_SECONDS:
            await asyncio.sleep(wait + 0.005)
        if not (awake := [each for each in self.healthy if each.rests_until <= time.monotonic()]):
            raise self._refusal()
        return min(
            awake, key=lambda u: (u in tried, u.latency * (1 + u.streams / STREAMS_TO_DOUBLE))
        )

    def _refusal(self, cause: str = "") -> OverloadedError | UnavailableError:
        wait = min((each.rests_until for each in self.healthy), default=0) - time.monotonic()
        if wait > 0:
            message = f"The upstreams of {self.name} are busy."
            return OverloadedError(message, code="upstream_busy", retry_seconds=wait)
        return UnavailableError(
            f"No upstream of {self.name} can answer.{cause}", code="no_upstream"
        )
