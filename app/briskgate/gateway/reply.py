"""The event stream of one request: its place in a generation, and its timings."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

from briskgate.gateway.events import Completion, Delta, merge
from briskgate.gateway.generation import Generation, Outcome
from briskgate.gateway.limits import Allowance
from briskgate.telemetry.metrics import Metrics

CacheResult = Literal["hit", "shared", "miss", "bypass"]


class Reply:
    """Ends exactly once. Workers never wait for a reader: a slow one gets its deltas merged."""

    def __init__(
        self,
        model: str,
        generation: Generation,
        cache: CacheResult,
        arrived: float,
        metrics: Metrics,
    ) -> None:
        self.model, self.cache = model, cache
        self.choices, self.usage = generation.choices, generation.usage
        self.dropped_turns = generation.dropped_turns
        self.cache_key: str | None = None
        self.allowances: list[Allowance] = []
        self.outcome: Outcome | None = None
        self._on_end: list[Callable[[], None]] = []
        self.keep: Callable[[], Awaitable[None]] | None = None  # awaited before the last deltas
        self._generation, self._arrived, self._metrics = generation, arrived, metrics
        self._changed, self._nonce = asyncio.Event(), secrets.token_hex(12)
        self._last_token_at: dict[int, float] = {}
        self._inter_token = (
            metrics.inter_token_latency.labels(model, cache) if cache != "hit" else None
        )
        metrics.cache_requests.labels(model, cache).inc()
        generation.follow(self)

    async def accepted(self) -> None:
        """Raises RequestError if a worker or upstream refuses it before its first token."""
        try:
            while self._generation.may_be_refused and not (self._last_token_at or self.outcome):
                await self._changed.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._generation.error and not self._last_token_at:
            raise self._generation.error

    def when_ended(self, callback: Callable[[], None]) -> None:
        """At once, if it already has."""
        if self.outcome:
            callback()
        else:
            self._on_end.append(callback)

    def part_id(self, kind: str, *place: int) -> str:
        """For a message or a call. It is this reply's own, even if the answer is shared."""
        return f"{kind}_{self._nonce}{bytes(place).hex()}"

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Raises RequestError if the reply fails, and just ends if it is cancelled."""
        read, deltas = 0, self._generation.deltas
        while not self.outcome or read < len(deltas):
            await self._changed.wait()
            self._changed.clear()
            if self.outcome == "cancelled":
                return
            if self.outcome == "completed" and self.keep:
                await self.keep()
            if unread := deltas[read:]:
                read += len(unread)
                yield merge(unread)
        if self.outcome == "failed" and self._generation.error:
            raise self._generation.error

    def completion(self) -> Completion:
        return self._generation.completion()

    def cancel(self) -> None:
        if not self.outcome:
            self._generation.leave(self)
            self.end("cancelled")

    def on_token(self, index: int, *, is_visible: bool) -> None:
        now = time.perf_counter()
        if not self._last_token_at:
            first_token = self._metrics.time_to_first_token.labels(self.model, self.cache)
            first_token.observe(now - self._arrived)
        elif self._inter_token and index in self._last_token_at:
            self._inter_token.observe(now - self._last_token_at[index])
        if is_visible or not self._last_token_at:
            self._changed.set()
        self._last_token_at[index] = now

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._changed.set()
        self._metrics.requests.labels(self.model, outcome).inc()
        if outcome == "completed":
            latency = self._metrics.request_latency.labels(self.model, self.cache)
            latency.observe(time.perf_counter() - self._arrived)
        while self._on_end:
            self._on_end.pop()()
