"""One sequence, from its admission to its last token, on however many workers that takes."""

import asyncio
import time
from typing import Protocol

from msgspec.structs import replace

from briskgate.errors import RequestError
from briskgate.protocol import Generate, Scores, Token
from briskgate.telemetry.trace import current_trace


class Listener(Protocol):
    """Hears a sequence's tokens up to the last, or one failure, unless it cancels first."""

    def on_start(self, at: float) -> None:
        """Of its first step on a worker, by perf_counter."""

    def on_token(self, token: Token) -> None: ...

    def on_scores(self, scores: Scores) -> None:
        """Some may come twice, if a worker has died."""

    def on_failure(self, error: RequestError) -> None: ...


class TokenQueue:
    """A listener for a caller that awaits tokens one by one."""

    def __init__(self) -> None:
        self._outcomes: asyncio.Queue[Token | RequestError] = asyncio.Queue()
        self._created_at = time.perf_counter()
        self._started_at: float | None = None

    def on_start(self, at: float) -> None:
        self._started_at = self._started_at or at

    def note_stages(self) -> None:
        """Tells the current request's trace where the time has gone since this was made."""
        now = time.perf_counter()
        current_trace().note("queue", self._created_at, self._started_at or now)
        if self._started_at:
            current_trace().note("prefill", self._started_at, now)

    def on_token(self, token: Token) -> None:
        self._outcomes.put_nowait(token)

    def on_scores(self, scores: Scores) -> None:
        """It asks for none."""

    def on_failure(self, error: RequestError) -> None:
        self._outcomes.put_nowait(error)

    async def next(self) -> Token:
        if isinstance(outcome := await self._outcomes.get(), RequestError):
            raise outcome
        return outcome


class InFlight:
    def __init__(self, request: Generate, listener: Listener) -> None:
        self.request = request
        self.listener = listener
        self.tokens: list[int] = []
        self.prefixes: list[int] = []  # hashes, one per block of the prompt
        self.uncached_tokens = 0  # a guess at those to compute before its worker gives it one
        self.crashes = 0  # of workers that it was on
        self.is_retrying = False  # it has had no token since its worker crashed
        self.failed_retries = 0  # crashes while it was retrying, since its last token
        self.paused_at = time.monotonic()

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what crashes its workers."""
        return self.failed_retries > 0

    def remainder(self) -> Generate:
        """What a worker needs to go on from the last token."""
        if not self.tokens:
            return self.request
        return replace(self.request, resumed=list(self.tokens), start_by=None, scores_prompt=False)

    def on_token(self, token: Token) -> None:
        self.tokens.append(token.token)
        self.uncached_tokens = 0
        self.failed_retries = 0
        self.is_retrying = False
        self.listener.on_token(token)

    def note_crash(self) -> None:
        self.crashes += 1
        self.failed_retries += self.is_retrying
        self.is_retrying = True
        self.paused_at = time.monotonic()
