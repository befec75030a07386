"""Follows a reply through its thought: closes it on time, and keeps the grammar for the answer."""

import copy
import time
from typing import Literal

import numpy as np
from llguidance import LLTokenizer

from briskgate.protocol import Generate, Thinking
from briskgate.runners.constraint import Constraint

ANSWER_TOKENS = 200  # a deadline leaves time for so many, or else half of its time
LONGEST_CHARACTER = 4  # in bytes


class ThoughtLimit:
    """Says when a thought has used up its budget, or its share of the time."""

    def __init__(self, budget: int | None, due: float | None) -> None:
        self.is_hurried = False
        self._budget = budget
        self._due = due
        self._tokens = 0
        self._last_bytes = b""
        self._first_at = 0.0

    def count(self, piece: bytes) -> None:
        """For each token of the thought."""
        self._tokens += 1
        self._last_bytes = (self._last_bytes + piece)[-LONGEST_CHARACTER:]

    def is_reached(self) -> bool:
        """A character that has been begun is let finish."""
        over = self._tokens - self._budget if self._budget is not None else -1
        if over < 0 and self._is_short_of_time():
            self.is_hurried = True
            over = 0
        is_mid_character = self._last_bytes.decode(errors="replace").endswith("\ufffd")
        return over >= (LONGEST_CHARACTER - 1 if is_mid_character else 0)

    def _is_short_of_time(self) -> bool:
        if not ((due := self._due) and self._tokens):
            return False
        now = time.perf_counter()
        self._first_at = self._first_at or now
        per_token = (now - self._first_at) / max(self._tokens - 1, 1)
        return due - now < min(ANSWER_TOKENS * per_token, (due - self._first_at) / 2)


class ThoughtGuard:
    """A sampler uses it as it would a Constraint. The gateway reads the same text, and so finds
    the same start and end of the thought."""

    def __init__(
        self,
        request: Generate,
        thinking: Thinking,
        answer: Constraint | None,
        tokenizer: LLTokenizer,
    ) -> None:
        self._thinking = thinking
        self._answer = answer
        self._tokenizer = tokenizer
        self._end_tokens = request.end_tokens
        self._state: Literal["possible", "open", "closed"] = "possible"
        self._undecided: tuple[int, ...] = ()  # they may be the start of the opening
        self._forced: list[int] = []
        self._recent = b""
        self._limit = ThoughtLimit(thinking.budget, thinking.due)
        if thinking.is_open:
            self._open()

    @property
    def is_active(self) -> bool:
        return bool(self._forced) or (self._state != "open" and self._has_format)

    @property
    def is_closed(self) -> bool:
        return self._state == "closed" and bool(self._answer and self._answer.is_closed)

    @property
    def is_hurried(self) -> bool:
        return self._limit.is_hurried

    def copy(self) -> "ThoughtGuard":
        other = copy.copy(self)
        other._answer = self._answer and self._answer.copy()
        other._limit = copy.copy(self._limit)
        return other

    def allowed(self, vocab_size: int) -> np.ndarray:
        if self._forced or not self._answer:
            return np.isin(np.arange(vocab_size), self._forced[:1])
        allowed = self._answer.allowed(vocab_size)
        if self._state == "possible" and self._thinking.opening_token is not None:
            allowed[self._thinking.opening_token] = True
        return allowed

    def take(self, token: int) -> bool:
        """False for a token that would keep the answer from its grammar."""
        if self._state == "possible":
            return self._take_first(token)
        if self._state == "open":
            return self._take_thought(token)
        if self._advance_forced(token):
            return True
        return self._answer.take(token) if self._answer else True

    @property
    def _has_format(self) -> bool:
        return bool(self._answer and self._answer.is_active)

    def _take_first(self, token: int) -> bool:
        opening = self._thinking.opening.encode()
        text = self._tokenizer.decode_bytes([*self._undecided, token]).lstrip()
        if text.startswith(opening):
            self._open()
            return True
        if opening.startswith(text) and not self._has_format:
            self._undecided += (token,)
            return True
        self._state = "closed"
        for each in self._undecided:
            self.take(each)
        return self.take(token)

    def _take_thought(self, token: int) -> bool:
        if token in self._end_tokens and not self._forced:
            return not self._has_format
        closing = self._thinking.closing.encode()
        piece = self._tokenizer.decode_bytes([token])
        text = self._recent + piece
        _, is_closing, beyond = text.partition(closing)
        if self._answer and beyond.strip():
            return False
        was_forced = self._advance_forced(token)
        self._recent = text[-len(closing) :]
        self._limit.count(piece)
        if is_closing:
            self._state = "closed"
            if not was_forced and not beyond and self._has_format:  # which allows no white space
                self._forced = self._thinking.gap
        elif not self._forced:
            self._close_if_due()
        return True

    def _advance_forced(self, token: int) -> bool:
        """A reply that is resumed on another worker may have gone another way."""
        was_forced = self._forced[:1] == [token]
        self._forced = self._forced[1:] if was_forced else []
        return was_forced

    def _open(self) -> None:
        self._state = "open"
        self._close_if_due()

    def _close_if_due(self) -> None:
        if self._limit.is_reached():
            self._forced = self._thinking.ending + self._thinking.gap
