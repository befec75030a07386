"""When a request that has had no token is also sent to a second upstream."""

import math
from collections import deque
from typing import Literal

SHARE = 0.1  # of requests
BURST = 10
TIMINGS = 200
FEWEST_TIMINGS = 20
# Where about one request in twenty stalls, the p95 may be a stall itself.
MOST_TIMES_P90 = 2


class Hedging:
    def __init__(self, after_ms: float | Literal["auto"]) -> None:
        self._after_ms = after_ms
        self._allowance = float(BURST)
        self._timings: deque[float] = deque(maxlen=TIMINGS)

    def admit(self) -> float | None:
        """Counts a request. Returns how long it waits before its hedge, if that is known."""
        self._allowance = min(BURST, self._allowance + SHARE)
        if self._after_ms != "auto":
            return self._after_ms / 1000
        if len(self._timings) < FEWEST_TIMINGS:
            return None
        ranked = sorted(self._timings)
        p90, p95 = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.9, 0.95))
        return min(p95, MOST_TIMES_P90 * p90)

    def take(self) -> bool:
        """Whether there is room for one more hedge, which is then counted."""
        has_room = self._allowance >= 1
        self._allowance -= has_room
        return has_room

    def note_first_token(self, seconds: float) -> None:
        self._timings.append(seconds)
