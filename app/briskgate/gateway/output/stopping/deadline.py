"""`early_stop.deadline_ms`: end in time, and if possible at the end of a sentence or line."""

import time

from briskgate.errors import TooLateError
from briskgate.gateway.output.stopping.checker import Cut
from briskgate.gateway.output.stopping.sentences import SentenceEnds

SHORT_SENTENCE, LONG_SENTENCE = 8, 60  # in tokens


def due_time(arrived: float, deadline_ms: float) -> float:
    """On the clock of perf_counter, leaving a moment to send the end."""
    return arrived + (deadline_ms - min(0.04 * deadline_ms + 2, 25)) / 1000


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
        self.due, self._ends = due, SentenceEnds()
        self._first_at, self._tokens = 0.0, 0
        self._holding_from: int | None = None
        self._has_words = False

    @property
    def held(self) -> int:
        if self._holding_from is None:
            return self._ends.held
        return self._ends.length - self._holding_from

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        now, start = time.perf_counter(), self._ends.length
        self._first_at, self._tokens = self._first_at or now, self._tokens + 1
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
