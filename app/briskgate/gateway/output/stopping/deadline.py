"""`early_stop.deadline_ms`: end in time, and if possible at the end of a sentence or line."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from briskgate.errors import TooLateError
from briskgate.gateway.output.stopping.checker import Cut
from briskgate.gateway.output.stopping.sentences import SentenceEnds

SHORT_SENTENCE = 8  # tokens
LONG_SENTENCE = 60


@asynccontextmanager
async def starting_in_time(
    arrived: float, deadline_ms: float | None
) -> AsyncIterator[float | None]:
    """Yields when the reply is due, by perf_counter, and refuses it if the block outlasts that."""
    if not deadline_ms:
        yield None
        return
    sending_ms = min(0.04 * deadline_ms + 2, 25)  # left over, to get the end to the client
    due = arrived + (deadline_ms - sending_ms) / 1000
    try:
        async with asyncio.timeout(due - time.perf_counter()):
            yield due
    except TimeoutError:
        raise too_late() from None


def too_late(cause: str = "The time ran out before the first token.") -> TooLateError:
    return TooLateError(
        f"This request cannot start within its deadline. {cause}",
        param="early_stop.deadline_ms",
        code="deadline_unreachable",
        forbid_retry=True,
    )


class DeadlineRule:
    """Near the deadline, each sentence is held back until it is whole, so that an unfinished one
    can be left out. Its owner keeps the timer, and feeds it one piece per token."""

    def __init__(self, due: float) -> None:
        self.due = due
        self._ends = SentenceEnds()
        self._first_at = 0.0
        self._tokens = 0
        self._holding_from: int | None = None
        self._has_words = False

    @property
    def held(self) -> int:
        if self._holding_from is None:
            return self._ends.held
        return self._ends.length - self._holding_from

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        now = time.perf_counter()
        start = self._ends.length
        self._first_at = self._first_at or now
        self._tokens = self._tokens + 1
        boundaries = list(self._ends.feed(piece))
        if "\n" in piece and self._has_words and not boundaries:
            boundaries.append(start + piece.rindex("\n"))
        self._has_words = self._has_words or bool(piece.strip())
        if not boundaries:
            return None
        per_token = (now - self._first_at) / max(self._tokens - 1, 1)
        if self.due - now < SHORT_SENTENCE * per_token:
            return Cut(self._ends.length, boundaries[-1], "deadline")
        is_near = self.due - now < LONG_SENTENCE * per_token
        self._holding_from = boundaries[-1] if is_near else None
        return None

    def last_end(self) -> int | None:
        """Where to cut now that the time is up. None keeps all."""
        if self._ends.is_in_doubt:
            return self._holding_from
        return next(self._ends.feed("\n"), self._holding_from)
