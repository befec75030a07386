"""`early_stop.regex`: end with the match that ends first."""

import re

from briskgate.early_stop import compile_regex
from briskgate.gateway.stopping.cutter import Cut

WINDOW = 256  # the longest match, in characters


class RegexRule:
    held = 0

    def __init__(self, pattern: str) -> None:
        self._regex, self._recent, self._length = compile_regex(pattern), "", 0
        # Whether `END\b` or `END$` has matched shows only in the next character.
        self._lookahead = int(bool(re.search(r"\\[bBz]|\$", re.sub(r"\\[\\$]", "", pattern))))

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        """RE2 sees the text on either side of the range searched, so anchors keep their meaning."""
        text, base = self._recent + piece, self._length - len(self._recent)
        ends = range(len(self._recent) + 1 - self._lookahead, len(text) + 1 - self._lookahead)
        self._recent, self._length = text[-WINDOW - 2 :], self._length + len(piece)
        if may_stop and ends and self._regex.search(text, max(0, ends[0] - WINDOW), ends[-1]):
            for end in ends:
                if self._regex.search(text, max(0, end - WINDOW), end):
                    return Cut(base + end + self._lookahead, base + end, "regex")
        return None
