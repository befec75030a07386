"""Reads arguments that are written as in brace_rules.py, and gives them back as JSON."""

import json

from briskgate.gateway.output.arguments import JsonReader

# It stands for the control token around a string. No decoded text holds half a surrogate pair, so
# a string may spell that token's name.
QUOTE = "\ud800"


class BraceReader:
    """It also takes JSON, in any part. It trusts the grammar, but raises nothing."""

    def __init__(self) -> None:
        self.rest: str | None = None
        self._brackets: list[str] = []  # those that are open
        self._is_at_key = False
        self._is_in_bare_key = False
        self._is_in_string = False
        self._json_string: JsonReader | None = None

    def feed(self, char: str) -> str:
        if self._is_in_string:
            self._is_in_string = char != QUOTE
            return _escaped(char) if self._is_in_string else '"'
        if self._is_in_bare_key:
            self._is_in_bare_key = char != ":"
            return _escaped(char) if self._is_in_bare_key else '": '
        if reader := self._json_string:
            reader.feed(char)
            self._json_string = reader if reader.is_within_value else None
            return char
        return "" if char.isspace() else self._between_strings(char)

    def _between_strings(self, char: str) -> str:
        was_at_key = self._is_at_key
        self._is_at_key = False
        if char == QUOTE:
            self._is_in_string = True
            return '"'
        if char == '"':
            self._json_string = JsonReader()
            return self._json_string.feed(char)
        if was_at_key and char != "}":
            self._is_in_bare_key = True
            return f'"{_escaped(char)}'
        if char in "{[":
            self._brackets.append(char)
        elif char in "}]":
            del self._brackets[-1:]
            self.rest = None if self._brackets else ""
        self._is_at_key = char in "{," and self._brackets[-1:] == ["{"]
        return f"{char} " if char in ",:" else char


def _escaped(char: str) -> str:
    return json.dumps(char, ensure_ascii=False)[1:-1]
