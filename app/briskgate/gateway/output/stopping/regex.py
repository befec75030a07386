"""`early_stop.regex`: end with the match that ends first."""

import re
import time

from briskgate.errors import InvalidRequestError
from briskgate.gateway.output.stopping.checker import Cut
from briskgate.settings.early_stop import compile_regex

WINDOW = 256  # the longest match, in characters
FIRST_SECONDS = 0.02
SECONDS_PER_TOKEN = 0.0003


class TimeBudget:
    """For all of a request's searches. They run on the event loop, and linear can still be slow."""

    def __init__(self) -> None:
        self._left = FIRST_SECONDS

    def spend(self, seconds: float) -> None:
        self._left = min(self._left + SECONDS_PER_TOKEN, FIRST_SECONDS) - seconds
        if self._left < 0:
            raise InvalidRequestError(
                "early_stop.regex is too slow to search. Lower its repeat counts.",
                param="early_stop.regex",
            )


class RegexRule:
    held = 0

    def __init__(self, pattern: str, budget: TimeBudget | None = None) -> None:
        self._regex = compile_regex(pattern)
        self._budget = budget
        self._recent = ""
        self._length = 0
        self._floor = 0  # the end of the last match that came too early to count
        # Whether `END\b` or `END$` has matched shows only in the next character.
        self._lookahead = int(bool(re.search(r"\\[bBz]|\$", re.sub(r"\\[\\$]", "", pattern))))

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        text = self._recent + piece
        base = self._length - len(self._recent)
        ends = range(len(self._recent) + 1 - self._lookahead, len(text) + 1 - self._lookahead)
        self._recent = text[-WINDOW - 2 :]
        self._length = self._length + len(piece)
        floor = max(0, self._floor - base)
        if ends and self._has_match(text, max(floor, ends[0] - WINDOW), ends[-1]):
            for end in ends:
                if self._has_match(text, max(floor, end - WINDOW), end):
                    if may_stop:
                        return Cut(base + end + self._lookahead, base + end, "regex")
                    floor = end
                    self._floor = base + end
        return None

    def _has_match(self, text: str, start: int, end: int) -> bool:
        """RE2 sees the text on either side of the range, so anchors keep their meaning."""
        started = time.thread_time()
        match = self._regex.search(text, start, end)
        if self._budget:
            self._budget.spend(time.thread_time() - started)
        return match is not None
