"""The event stream of one request: a mailbox between the workers and the client."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Literal

from briskgate.errors import RequestError
from briskgate.gateway.events import Completion, Delta, Usage, merge
from briskgate.telemetry.metrics import Metrics

CacheResult = Literal["hit", "miss", "bypass"]
Outcome = Literal["completed", "failed", "cancelled"]


class Reply:
    """Ends exactly once. Workers never wait for a reader: a slow one gets its deltas merged."""

    def __init__(
        self, model: str, choices: int, cache: CacheResult, arrived: float, metrics: Metrics
    ) -> None:
        self.model, self.choices, self.cache, self.usage = model, choices, cache, Usage()
        self.outcome: Outcome | None = None
        self.on_end: list[Callable[[], None]] = []
        self._unfinished, self._arrived, self._metrics = choices, arrived, metrics
        self._deltas: list[Delta] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._last_token_at: dict[int, float] = {}
        self._inter_token = (
            metrics.inter_token_latency.labels(model, cache) if cache != "hit" else None
        )
        metrics.cache_requests.labels(model, cache).inc()

    def push(self, delta: Delta) -> None:
        """Takes one delta per token, even when its text is held back."""
        self._time_token(delta.index)
        if delta.text or delta.logprobs or delta.stop_reason:
            self._deltas.append(delta)
            self._changed.set()
        if delta.stop_reason:
            self._unfinished -= 1
            if not self._unfinished:
                self._end("completed")

    def fail(self, error: RequestError) -> None:
        if not self.outcome:
            self._error = error
            self._end("failed")

    def cancel(self) -> None:
        if not self.outcome:
            self._end("cancelled")

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Raises RequestError if the reply fails, and just ends if it is cancelled."""
        read = 0
        while self.outcome != "cancelled" and (not self.outcome or read < len(self._deltas)):
            await self._changed.wait()
            self._changed.clear()
            if unread := self._deltas[read:]:
                read += len(unread)
                yield merge(unread)
        if self._error:
            raise self._error

    def completion(self) -> Completion:
        return Completion(merge(self._deltas), self.usage)

    def _time_token(self, index: int) -> None:
        now = time.perf_counter()
        if not self._last_token_at:
            first_token = self._metrics.time_to_first_token.labels(self.model, self.cache)
            first_token.observe(now - self._arrived)
        elif self._inter_token and index in self._last_token_at:
            self._inter_token.observe(now - self._last_token_at[index])
        self._last_token_at[index] = now

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._changed.set()
        self._metrics.requests.labels(self.model, outcome).inc()
        if outcome == "completed":
            latency = self._metrics.request_latency.labels(self.model, self.cache)
            latency.observe(time.perf_counter() - self._arrived)
        while self.on_end:
            self.on_end.pop()()
