"""`early_stop.repetition`: end a reply that says the same thing over and over."""

import re
from typing import NamedTuple

from briskgate.gateway.output.stopping.checker import Cut
from briskgate.gateway.output.stopping.markdown import CodeTracker


class Loop(NamedTuple):
    """The least that counts as one."""

    repeats: int
    characters: int


PROSE = Loop(3, 160)
LIST = Loop(6, 300)
LAYOUT = Loop(24, 1500)
WINDOW = 4096
LONGEST_SPAN = 3600  # or long rows could never repeat often enough within the window
PROBE = 32  # the last so many characters are looked for earlier, to guess the period
GUESSES = 8
CLAUSE_ENDS = frozenset(".!?。！？\n")
MIN_GAP = 8  # characters between checks, at the end of a clause
MAX_GAP = 64  # and anywhere else

NUMBERING = re.compile(r"(?m)^ *\d+[.)] ")  # a looping list still counts on
BULLET = re.compile(r"\n\s*[-*+•] ")
TABLE_OR_CODE = re.compile(r"[|\t{}\[\]<>=]|\w\(|;\n|\n  |\n[a-z_]+: |\w,[^\s\d]|\d,\d+,")
WORD = re.compile(r"[^\W\d_]")


class RepetitionRule:
    held = 0

    def __init__(self) -> None:
        self._code = CodeTracker()
        self._recent = ""
        self._length = 0
        self._checked_at = 0

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        for char in piece:
            self._code.add(char)
            self._recent = self._recent[1 - WINDOW :] + char
            self._length = self._length + 1
            if self._length - self._checked_at >= (MIN_GAP if char in CLAUSE_ENDS else MAX_GAP):
                self._checked_at = self._length
                if may_stop and self._ends_in_a_loop():
                    return Cut(self._length, self._length, "repetition")
        return None

    def _ends_in_a_loop(self) -> bool:
        text = NUMBERING.sub("- ", self._recent)
        found = len(text) - PROBE
        for _ in range(GUESSES):
            if (found := text.rfind(text[-PROBE:], 0, max(0, found + PROBE - 1))) < 0:
                break
            period = len(text) - PROBE - found
            loop = self._threshold(text[-period:] * 3)
            span = max(loop.repeats * period, loop.characters)
            span = max(min(span, LONGEST_SPAN), PROSE.repeats * period)
            if span <= len(text) and text[-span:-period] == text[period - span :]:
                return True
        return False

    def _threshold(self, repeated: str) -> Loop:
        """Rows, rules and code repeat for good reasons, so they get far more rope."""
        if self._code.is_in_code or TABLE_OR_CODE.search(repeated) or not WORD.search(repeated):
            return LAYOUT
        return LIST if BULLET.search(repeated) else PROSE
