"""Splits a reply that follows an outline into its thought, text and calls, a token at a time.

It goes by tokens, so text that spells a marker stays text.
"""

from typing import NamedTuple

from briskgate.engine.outline import Place
from briskgate.gateway.output.braces import QUOTE
from briskgate.gateway.output.calls import CallPiece, new_parser
from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.prompt.structure.grammar import Structure
from briskgate.protocol import Outline


class Piece(NamedTuple):
    """What one token adds to a reply."""

    text: str = ""
    thought: str = ""
    calls: tuple[CallPiece, ...] = ()
    thought_tokens: int = 0  # with those of a thought's heading, once that is whole
    has_logprobs: bool = False  # only the answer's tokens keep theirs


class SectionReader:
    def __init__(
        self, outline: Outline, detokenizer: Detokenizer, structure: Structure | None
    ) -> None:
        self._place = Place(outline, outline.first)
        self._detokenizer = detokenizer
        self._parser = new_parser(structure) if structure else None
        self._quote_token = structure.quote_token if structure else None
        self._spaces = ""  # they are part of the thought only if more of it follows
        self._has_text = False
        self._gap = ""  # between one section of text and the next

    def read(self, token: int) -> Piece:
        was_thinking = self._place.kind == "thought"
        if not (place := self._place.after(token)):
            raise ValueError(f"The token {token} cannot come in the section {self._place.name}")
        self._place = place
        if place.begun:
            return Piece(thought_tokens=was_thinking)
        if place.heading:
            self._detokenizer.reset()
            self._gap = "\n\n" * self._has_text
            if place.kind == "calls":
                return self._read_calls(place.heading)
            opening = len(place.heading) if place.kind == "thought" else 0
            return Piece(thought_tokens=opening + was_thinking)
        if place.kind == "calls":
            return self._read_calls((token,))
        text = self._detokenizer.add(token)
        return self._read_thought(text) if place.kind == "thought" else self._read_text(text)

    def _read_thought(self, more: str) -> Piece:
        if not (words := more.rstrip()):
            self._spaces += more
            return Piece(thought_tokens=1)
        thought = self._spaces + words
        self._spaces = more[len(words) :]
        return Piece(thought=thought, thought_tokens=1)

    def _read_text(self, text: str) -> Piece:
        if text:
            text = self._gap + text
            self._gap = ""
            self._has_text = True
        return Piece(text, has_logprobs=True)

    def _read_calls(self, tokens: tuple[int, ...]) -> Piece:
        add = self._detokenizer.add
        text = "".join(QUOTE if each == self._quote_token else add(each) for each in tokens)
        _, calls = self._parser.feed(text) if self._parser else ("", [])
        return Piece(calls=tuple(calls), has_logprobs=True)
