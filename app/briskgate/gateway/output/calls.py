"""Splits a reply into its text and its tool calls, as it arrives."""

from briskgate.gateway.events import CallPiece
from briskgate.gateway.output.stopping.sequences import unfinished_start
from briskgate.gateway.prompt.structure.grammar import Structure
from briskgate.gateway.prompt.structure.syntax import CallSyntax


class CallParser:
    """Once calls begin, a grammar keeps them well formed and ends the reply after the last."""

    def __init__(self, syntax: CallSyntax, names: list[str], *, may_follow_text: bool) -> None:
        self._syntax = syntax
        self._names = names
        self._marker = syntax.marker if may_follow_text else None
        self._headings = self._headings_after(syntax.opening)
        self._held = ""  # what may be the start of a heading: all that precedes the arguments
        self._is_text = False  # the reply can no longer turn out to be a call
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False
        self._is_in_arguments = False
        self.calls = 0

    def feed(self, piece: str) -> tuple[str, list[CallPiece]]:
        text = ""
        pieces = []
        for char in piece:
            if self._is_text:
                text += char
            elif self._is_in_arguments:
                pieces.append(CallPiece(self.calls - 1, None, char))
                self._follow_json(char)
            else:
                self._held += char
                if name := self._headings.get(self._held.lstrip()):
                    pieces.append(CallPiece(self.calls, name, ""))
                    self._begin_call()
                elif not self.calls:
                    text += self._release_text()
        return text, CallPiece.joined(pieces)

    def finish(self) -> str:
        """Held text that turned out to begin no call."""
        has_begun = self.calls or (self._syntax.marker or self._syntax.opening) in self._held
        return "" if has_begun else self._held

    def _headings_after(self, lead: str) -> dict[str, str]:
        return {f"{lead}{name}{self._syntax.middle}".lstrip(): name for name in self._names}

    def _begin_call(self) -> None:
        self._headings = self._headings_after(self._syntax.separator or "")
        self.calls = self.calls + 1
        self._held = ""
        self._is_in_arguments = True

    def _release_text(self) -> str:
        held = self._held
        if self._marker:
            start = 0 if held.startswith(self._marker) else unfinished_start(held, self._marker)
        else:
            self._is_text = not any(each.startswith(held.lstrip()) for each in self._headings)
            start = len(held) if self._is_text else 0
        self._held = held[start:]
        return held[:start]

    def _follow_json(self, char: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped = char == "\\"
            self._is_in_string = char != '"'
        else:
            self._is_in_string = char == '"'
            self._depth += (char == "{") - (char == "}")
            self._is_in_arguments = self._depth > 0


def new_parser(structure: Structure) -> CallParser | None:
    """None if the reply cannot hold a call."""
    if not structure.tool_names:
        return None
    may_follow_text = bool(structure.grammar.trigger) and not structure.grammar.is_anchored
    return CallParser(structure.syntax, structure.tool_names, may_follow_text=may_follow_text)
