"""Splits a reply into its text and its tool calls, as it arrives."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from briskgate.gateway.output.arguments import ArgumentReader, JsonReader, KeywordReader
from briskgate.gateway.output.braces import BraceReader
from briskgate.gateway.output.stopping.sequences import unfinished_start
from briskgate.gateway.prompt.structure.grammar import Structure
from briskgate.gateway.prompt.structure.keyword_rules import BareTypes
from briskgate.gateway.prompt.structure.syntax import CallSyntax


class CallPiece(NamedTuple):
    """More of one tool call. Its first piece has its name."""

    number: int
    name: str | None
    arguments: str

    @staticmethod
    def joined(pieces: Iterable["CallPiece"]) -> list["CallPiece"]:
        """One per call."""
        runs = [list(run) for _, run in groupby(pieces, lambda piece: piece.number)]
        return [run[0]._replace(arguments="".join(p.arguments for p in run)) for run in runs]


class CallParser:
    """Once calls begin, a grammar keeps them well formed and ends the reply after the last."""

    def __init__(
        self, syntax: CallSyntax, tools: Mapping[str, BareTypes], *, may_follow_text: bool
    ) -> None:
        self._syntax = syntax
        self._tools = tools
        self._markers = syntax.markers if may_follow_text else ()
        middles = syntax.middles
        if syntax.marker and syntax.other_marker:
            middles[syntax.opening.replace(syntax.marker, syntax.other_marker)] = [syntax.middle]
        self._headings = self._headings_after(middles)
        self._held = ""  # what may be the start of a heading: all that precedes the arguments
        self._is_text = False  # the reply can no longer turn out to be a call
        self._reader: ArgumentReader | None = None  # set while arguments are being read
        self.calls = 0

    def feed(self, piece: str) -> tuple[str, list[CallPiece]]:
        text = ""
        pieces = []
        for char in piece:
            if self._is_text:
                text += char
            elif self._reader:
                pieces += self._read_arguments(self._reader, char)
            else:
                self._held += char
                if name := self._headings.get(self._held.lstrip()):
                    pieces += self._begin_call(name, char)
                elif not self.calls:
                    text += self._release_text()
        return text, CallPiece.joined(pieces)

    def finish(self) -> str:
        """Held text that turned out to begin no call."""
        openings = self._syntax.markers or (self._syntax.opening,)
        has_begun = self.calls or any(each in self._held for each in openings)
        return "" if has_begun else self._held

    def _headings_after(self, middles: Mapping[str, list[str]]) -> dict[str, str]:
        """If nothing marks the end of a name, a heading takes in the next character."""
        syntax = self._syntax
        next_chars = ["{"]
        if syntax.keywords:
            next_chars = [syntax.keywords.key_opening[:1], syntax.closing[:1]]
        return {
            f"{lead}{name}{end}".lstrip(): name
            for lead, ends in middles.items()
            for end in (ends if syntax.middle else next_chars)
            for name in self._tools
        }

    def _begin_call(self, name: str, last_char: str) -> list[CallPiece]:
        syntax = self._syntax
        if not self.calls:
            self._headings = self._headings_after({syntax.separator or "": [syntax.middle]})
        self.calls += 1
        self._held = ""
        pieces = [CallPiece(self.calls - 1, name, "")]
        self._reader = BraceReader() if syntax.quote else JsonReader()
        if syntax.keywords:
            self._reader = KeywordReader(syntax.keywords, syntax.closing, self._tools[name])
        if not syntax.middle:
            pieces += self._read_arguments(self._reader, last_char)
        return pieces

    def _read_arguments(self, reader: ArgumentReader, char: str) -> list[CallPiece]:
        written = reader.feed(char)
        if reader.rest is not None:
            self._held = reader.rest
            self._reader = None
        return [CallPiece(self.calls - 1, None, written)] if written else []

    def _release_text(self) -> str:
        held = self._held
        if markers := self._markers:
            start = (
                0 if held.startswith(markers) else min(unfinished_start(held, m) for m in markers)
            )
        else:
            self._is_text = not any(each.startswith(held.lstrip()) for each in self._headings)
            start = len(held) if self._is_text else 0
        self._held = held[start:]
        return held[:start]


def new_parser(structure: Structure) -> CallParser | None:
    """None if the reply cannot hold a call."""
    if not structure.tools:
        return None
    may_follow_text = bool(structure.grammar.triggers) and not structure.grammar.is_anchored
    return CallParser(structure.syntax, structure.tools, may_follow_text=may_follow_text)
