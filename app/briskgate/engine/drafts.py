"""Guesses a reply's next tokens from what followed the same words earlier in its prompt or itself.

A guess is only ever checked against the token that the model chooses, so it cannot change a reply.
"""

from bisect import bisect_right

LONGEST_DRAFT = 15
# A match's length picks its kind. Each kind has a chance of going on, before any evidence.
KIND_STARTS = (1, 2, 3, 5, 8)
FIRST_CHANCES = (0.1, 0.25, 0.45, 0.65, 0.85)
LEARNING_RATE = 0.08


class Drafter:
    """For one sequence. It scores a guess at every token, computed or not, and so knows how far to
    trust itself even while drafts are off."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since str.rfind searches at memory speed
        self._chances = list(FIRST_CHANCES)
        self._source = self._matched = 0  # the last `_matched` tokens also came before `_source`

    def draft(self, tokens: list[int], least_chance: float, most: int) -> list[int]:
        """As many as each have at least that chance of being reached and being right."""
        self._catch_up(tokens)
        draft, chance = list[int](), 1.0
        while self._matched and len(draft) < min(most, LONGEST_DRAFT):
            chance *= self._chances[_kind(self._matched + len(draft))]
            if chance < least_chance:
                break
            at = self._source + len(draft)  # past the end, a short loop goes round again
            draft.append(tokens[at] if at < len(tokens) else draft[at - len(tokens)])
        return draft

    def _catch_up(self, tokens: list[int]) -> None:
        known = len(self._text)
        self._text += "".join(map(chr, tokens[known:]))
        for token in tokens[known:]:
            if not self._matched:
                break
            kind, is_hit = _kind(self._matched), token == tokens[self._source]
            self._chances[kind] += LEARNING_RATE * (is_hit - self._chances[kind])
            self._source, self._matched = self._source + 1, (self._matched + 1) * is_hit
        if self._matched < KIND_STARTS[-1]:
            self._find_match()

    def _find_match(self) -> None:
        """The latest of the longest, if that beats the one being followed."""
        for length in range(self._matched + 1, min(KIND_STARTS[-1], len(self._text) - 1) + 1):
            if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                return
            self._source, self._matched = start + length, length


def _kind(matched: int) -> int:
    return bisect_right(KIND_STARTS, matched) - 1
