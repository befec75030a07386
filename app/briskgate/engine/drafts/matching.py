"""Guesses that a reply goes on as a known text does, from the place where the two last matched."""

import struct
from abc import ABC, abstractmethod
from bisect import bisect_right

from briskgate.engine.drafts.proposer import Guess, HitRate
from briskgate.protocol import DraftSource

# A match's length picks its kind. Each kind has a chance of going on, before any evidence.
KIND_STARTS = (1, 2, 3, 5, 8)
PRIORS = (0.1, 0.25, 0.45, 0.65, 0.85)
LEARNING_RATE = 0.08
LONGEST_SEARCH = KIND_STARTS[-1]


class _Matcher(ABC):
    """Texts are strings with a character for each token, since str.find runs at memory speed."""

    def __init__(self, text: list[int], tokens: list[int]) -> None:
        self._text = _spell(text)
        self._tail = _spell(tokens[-LONGEST_SEARCH:])
        self._rates = [HitRate(prior, LEARNING_RATE) for prior in PRIORS]
        # The sequence's last `_matched` tokens also come before `_cursor` in the text.
        self._cursor = 0
        self._matched = 0

    def propose(self, guessed: list[int]) -> list[Guess]:
        expected = self._continuation(len(guessed) + 1)
        if not (
            self._matched and len(expected) > len(guessed) and expected[:-1] == _spell(guessed)
        ):
            return []
        kind = bisect_right(KIND_STARTS, self._matched + len(guessed)) - 1
        return [Guess(ord(expected[-1]), self._rates[kind])]

    def observe(self, token: int) -> None:
        self._tail = self._tail[1 - LONGEST_SEARCH :] + chr(token)
        if self._matched and self._continuation(1) == chr(token):
            self._cursor += 1
            self._matched += 1
        else:
            self._matched = 0
        self._find_longer_match()

    def _continuation(self, count: int) -> str:
        return self._text[self._cursor : self._cursor + count]

    def _find_longer_match(self) -> None:
        for length in range(self._matched + 1, len(self._tail) + 1):
            if (start := self._search(self._tail[-length:])) < 0:
                return
            self._cursor = start + length
            self._matched = length

    @abstractmethod
    def _search(self, ending: str) -> int:
        """Where in the text the most promising occurrence starts, or -1."""


class ContextProposer(_Matcher):
    """The text is the sequence itself: its prompt, and its reply so far."""

    source: DraftSource = "context"

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens, tokens)

    def observe(self, token: int) -> None:
        self._text += chr(token)
        super().observe(token)

    def _continuation(self, count: int) -> str:
        """Past the end, a short loop goes round again."""
        rest = super()._continuation(count)
        return (rest * count)[:count]

    def _search(self, ending: str) -> int:
        return self._text.rfind(ending, 0, -1)


class PredictionProposer(_Matcher):
    """The text is what the client expects the reply to be, and is trusted from its first token."""

    source: DraftSource = "prediction"

    def __init__(self, prediction: list[int], reply: list[int]) -> None:
        super().__init__(prediction, [])
        self._matched = LONGEST_SEARCH
        for token in reply:
            self.observe(token)

    def foresees(self, token: int) -> bool:
        """Whether this next token is the prediction's, or resumes it after an insertion."""
        return self._continuation(1) == chr(token)

    def _search(self, ending: str) -> int:
        """An edited text goes on near where it left off."""
        ahead = self._text.find(ending, max(0, self._cursor - len(ending)))
        return ahead if ahead >= 0 else self._text.rfind(ending)


def _spell(tokens: list[int]) -> str:
    return struct.pack(f"<{len(tokens)}I", *tokens).decode("utf-32-le", "surrogatepass")
