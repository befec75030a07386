"""Whether fetching KV is faster than computing it, judged by this worker's own timings."""

import logging
import time

log = logging.getLogger(__name__)

PROMPT_STEP_TOKENS = 32  # a smaller step shows the speed of memory, not of reading a prompt
LATENCY_SECONDS = 0.02  # a loss below this is not worth acting on
PAUSE_SECONDS = 10


class Pace:
    def __init__(self) -> None:
        self._seconds_per_token: float | None = None  # until it is known, fetching is trusted
        self._paused_until = 0.0
        self._has_lost = False

    @property
    def favours_fetching(self) -> bool:
        return time.monotonic() >= self._paused_until

    def note_step(self, tokens: int, seconds: float) -> None:
        if tokens >= PROMPT_STEP_TOKENS:
            latest = seconds / tokens
            self._seconds_per_token = 0.8 * (self._seconds_per_token or latest) + 0.2 * latest

    def note_fetch(self, tokens: int, seconds: float) -> None:
        """With the totals of one restore so far. A loss pauses fetching for a while."""
        if self._seconds_per_token and seconds > tokens * self._seconds_per_token + LATENCY_SECONDS:
            self._paused_until = time.monotonic() + PAUSE_SECONDS
            if not self._has_lost:
                log.warning(
                    "Fetching %d tokens of KV took %.0f ms, and computing them takes %.0f. "
                    "Whenever that happens, prompts are computed for the next %d s",
                    *(tokens, seconds * 1e3, tokens * self._seconds_per_token * 1e3, PAUSE_SECONDS),
                )
            self._has_lost = True
