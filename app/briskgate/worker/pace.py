"""How fast this worker has lately been, and so how much a step should take on, and whether
fetching KV beats computing it."""

import logging
import math
import time

log = logging.getLogger(__name__)

PROMPT_STEP_TOKENS = 32  # a smaller step shows the speed of memory, not of reading a prompt
FEWEST_TOKENS = 4  # so that a question behind a long prompt gets some of them
SHORT_PROMPT_STRETCH = 6
LATENCY_SECONDS = 0.02  # a loss below this is not worth acting on
PAUSE_SECONDS = 10
STALE_SECONDS = 30  # or one bad spell could have prompts refused, and so never timed, for good


class Pace:
    def __init__(self) -> None:
        self.seconds_per_step = 0.0
        self.stepped_at = 0.0  # when the last step ended
        self._seconds_per_decode = 0.0  # of a step that reads no prompt
        self._seconds_per_token = 0.0
        self._timed_at = 0.0
        self._paused_until = 0.0
        self._has_lost = False

    @property
    def seconds_per_token(self) -> float | None:
        """Of a prompt. None if none has been read lately."""
        is_fresh = time.monotonic() - self._timed_at < STALE_SECONDS
        return self._seconds_per_token if is_fresh and self._seconds_per_token else None

    @property
    def favours_fetching(self) -> bool:
        return time.monotonic() >= self._paused_until

    def tokens_in(self, seconds: float | None, *, is_short: bool = False) -> int | None:
        """Of a prompt. However short the time, they may take as long as the streams' own step:
        up to there its rows hide behind the reading of the weights.

        A short prompt may take more. It holds the streams up for only a few steps, and to spread
        it thinly would keep it out of the batch, and delay its first token several times over.
        """
        if not (seconds and self._seconds_per_token):
            return None
        tokens = math.ceil(max(seconds, self._seconds_per_decode) / self._seconds_per_token)
        hurried = min(PROMPT_STEP_TOKENS, SHORT_PROMPT_STRETCH * tokens) if is_short else 0
        return max(FEWEST_TOKENS, tokens, hurried)

    def note_step(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        self.stepped_at = time.monotonic()
        self.seconds_per_step = _blend(self.seconds_per_step, seconds)
        if not prompt_tokens:
            self._seconds_per_decode = _blend(self._seconds_per_decode, seconds)
        if tokens >= PROMPT_STEP_TOKENS:
            self._seconds_per_token = _blend(self.seconds_per_token, seconds / tokens)
            self._timed_at = time.monotonic()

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


def _blend(average: float | None, latest: float) -> float:
    return 0.8 * (average or latest) + 0.2 * latest
