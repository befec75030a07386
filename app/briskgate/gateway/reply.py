"""The event stream of one request: its place in a generation."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable

from briskgate.gateway.events import Completion, Delta, merge
from briskgate.gateway.generation import Generation, Outcome
from briskgate.gateway.limits import Allowance
from briskgate.gateway.meter import CacheResult, Meter


class Reply:
    """Ends exactly once. Workers never wait for a reader: a slow one gets its deltas merged."""

    def __init__(
        self, model: str, generation: Generation, cache: CacheResult, meter: Meter
    ) -> None:
        self.model, self.cache = model, cache
        self.choices, self.usage = generation.choices, generation.usage
        self.dropped_turns = generation.dropped_turns
        self.cache_key: str | None = None
        self.allowances: list[Allowance] = []
        self.outcome: Outcome | None = None
        self._on_end: list[Callable[[], None]] = []
        self.keep: Callable[[], Awaitable[None]] | None = None  # awaited before the last deltas
        self._generation, self._meter, self._has_token = generation, meter, False
        self._changed, self._nonce = asyncio.Event(), secrets.token_hex(12)
        generation.follow(self)

    async def accepted(self) -> None:
        """Raises RequestError if a worker or upstream refuses it before its first token."""
        try:
            while self._generation.may_be_refused and not (self._has_token or self.outcome):
                await self._changed.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._generation.error and not self._has_token:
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
        self._meter.on_token(index)
        if is_visible or not self._has_token:
            self._changed.set()
        self._has_token = True

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._changed.set()
        self._meter.end(outcome)
        while self._on_end:
            self._on_end.pop()()
