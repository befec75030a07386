"""Follows where a text is in code."""

import re

FENCE = re.compile(r"(?:[^`]*(`{3,})|[\s>]*(~{3,}))([^`]*)")
INDENTED = re.compile(r"(?: {4}|\t)\s*(?![-*+] |\d+\.)\S")
LINE_START = 200  # characters; enough to reach a fence


class CodeTracker:
    def __init__(self) -> None:
        self._fence = ""
        self._line = ""
        self._last = ""
        self._is_inline = False

    @property
    def is_in_code(self) -> bool:
        return bool(self._fence or self._is_inline or INDENTED.match(self._line))

    def add(self, char: str) -> None:
        if char == "\n":
            if match := FENCE.fullmatch(self._line):
                fence = match[1] or match[2]
                if not self._fence:
                    self._fence = fence
                elif fence.startswith(self._fence) and not match[3].strip():
                    self._fence = ""
            self._line = ""
            self._is_inline = False
        elif len(self._line) < LINE_START:
            self._line += char
        if char == "`" and self._last != "`":
            self._is_inline = not self._is_inline
        self._last = char
