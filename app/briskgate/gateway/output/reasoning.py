"""Splits a reply into its thought and its answer, as it arrives."""

from typing import Literal

from briskgate.gateway.output.stopping.sequences import unfinished_start
from briskgate.gateway.prompt.thoughts import ThoughtStart, ThoughtSyntax

MAX_INDENT = 256


class ThoughtParser:
    """A thought counts only if it opens the reply. White space around its markers is left out."""

    def __init__(self, syntax: ThoughtSyntax, start: ThoughtStart) -> None:
        self._syntax = syntax
        self._state: Literal[ThoughtStart, "closed", "answering"] = start
        self._held = ""
        self._spaces: list[str] = []  # they are part of the thought only if more of it follows

    @property
    def is_undecided(self) -> bool:
        return self._state == "possible"

    @property
    def is_answering(self) -> bool:
        return self._state == "answering"

    def feed(self, piece: str) -> tuple[str, str]:
        """Returns more of the thought, and more of the answer."""
        text = self._held + piece
        self._held = ""
        thought = ""
        if self._state == "possible":
            text = self._decide(text)
        if self._state == "open" and (text := text.lstrip()):
            self._state = "begun"
        if self._state == "begun":
            thought, text = self._read_thought(text)
        if self._state == "closed" and (text := self._after_gap(text)):
            self._state = "answering"
        return thought, text

    def finish(self) -> tuple[str, str]:
        """What was held back, now that the reply has ended."""
        held = self._held
        self._held = ""
        if self._state == "possible":
            self._state = "answering"
            return "", held
        if self._state == "closed" or not held:
            return "", ""
        return "".join([*self._spaces, held]), ""

    def _after_gap(self, text: str) -> str:
        """An answer that starts on a line of its own keeps its indent."""
        answer = text.lstrip()
        _, newline, indent = text.removesuffix(answer).rpartition("\n")
        if not answer:
            self._held = newline + indent[-MAX_INDENT:]
            return ""
        return indent + answer if newline else answer

    def _decide(self, text: str) -> str:
        opening = self._syntax.opening
        start = text.lstrip()
        if start.startswith(opening):
            self._state = "open"
            return start.removeprefix(opening)
        if opening.startswith(start):
            self._held = text
            return ""
        self._state = "answering"
        return text

    def _read_thought(self, text: str) -> tuple[str, str]:
        thought, is_closed, answer = text.partition(self._syntax.closing)
        if is_closed:
            self._state = "closed"
        else:
            self._held = thought[unfinished_start(thought, self._syntax.closing) :]
            thought = thought.removesuffix(self._held)
        words = thought.rstrip()
        if not words:
            self._spaces.append(thought)
            return "", answer
        spaces = self._spaces
        self._spaces = [thought[len(words) :]]
        return "".join([*spaces, words]), answer
