"""Follows where a text is in code."""

import re

FENCE = re.compile(r"\s*(?:(?:[-*]|\d+\.) )?(`{3,}|~{3,})([^`]*)")
LINE_START = 80  # characters; enough for a fence and its language


class CodeTracker:
    def __init__(self) -> None:
        self._fence, self._line, self._last = "", "", ""
        self._is_inline = False

    @property
    def is_in_code(self) -> bool:
        return bool(self._fence) or self._is_inline

    def add(self, char: str) -> None:
        if char == "\n":
            if match := FENCE.fullmatch(self._line):
                if not self._fence:
                    self._fence = match[1]
                elif match[1].startswith(self._fence) and not match[2].strip():
                    self._fence = ""
            self._line, self._is_inline = "", False
        elif len(self._line) < LINE_START:
            self._line += char
        if char == "`" and self._last != "`":
            self._is_inline = not self._is_inline
        self._last = char
