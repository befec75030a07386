"""Holds a reply to its outline: its headings are well formed, its thought ends on time, and its
grammar applies to the answer or the calls."""

import copy

import numpy as np
from llguidance import LLTokenizer

from briskgate.engine.outline import Place
from briskgate.protocol import Generate, Outline
from briskgate.runners.constraint import Constraint
from briskgate.runners.thinking import ThoughtLimit


class SectionGuard:
    """A sampler uses it as it would a Constraint. Free text needs no mask, since a stray marker
    is refused when it comes, and the sampler chooses again."""

    def __init__(
        self, request: Generate, outline: Outline, answer: Constraint | None, tokenizer: LLTokenizer
    ) -> None:
        self._place = Place(outline, outline.first)
        self._answer = answer
        self._tokenizer = tokenizer
        self._end_tokens = request.end_tokens
        self._limit = ThoughtLimit(outline.budget, outline.due)
        self._forced: list[int] = []
        self._close_if_due()

    @property
    def is_active(self) -> bool:
        content = self._place.content
        return bool(self._forced) or not content or content.has_grammar

    @property
    def is_closed(self) -> bool:
        return self._place.has_grammar and bool(self._answer and self._answer.is_closed)

    @property
    def is_hurried(self) -> bool:
        return self._limit.is_hurried

    def copy(self) -> "SectionGuard":
        other = copy.copy(self)
        other._answer = self._answer and self._answer.copy()
        other._limit = copy.copy(self._limit)
        return other

    def allowed(self, vocab_size: int) -> np.ndarray:
        if self._answer and self._place.content and not self._forced:
            allowed = self._answer.allowed(vocab_size)
        else:
            allowed = np.zeros(vocab_size, bool)
        allowed[self._forced[:1] or self._place.heading_tokens] = True
        return allowed

    def take(self, token: int) -> bool:
        """False for a token that the outline has no place for."""
        if not (place := self._place.after(token)):
            return False
        if token in self._end_tokens:
            return place.kind != "thought" or place.outline.may_end_in_thought
        self._place = place
        # A reply that is resumed on another worker may have gone another way.
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        if place.has_grammar and self._answer:  # which covers the section's heading too
            return all(map(self._answer.take, place.heading or [token]))
        if place.kind == "thought" and not (place.begun or self._forced):
            if not place.heading:
                self._limit.count(self._tokenizer.decode_bytes([token]))
            self._close_if_due()
        return True

    def _close_if_due(self) -> None:
        if self._place.kind == "thought" and self._limit.is_reached():
            self._forced = self._place.outline.thought_closing
