"""Reads one call's arguments a character at a time, and gives them back as JSON."""

import json
from collections.abc import Generator
from typing import Protocol, TypeVar

import pydantic_core

from briskgate.gateway.output.stopping.sequences import unfinished_start
from briskgate.gateway.prompt.structure.keyword_rules import (
    PYTHON_CONSTANTS,
    TYPE_NAMES,
    BareTypes,
)
from briskgate.gateway.prompt.structure.syntax import KeywordSyntax

Result = TypeVar("Result")
Reading = Generator[None, str, Result]  # is sent characters, until it has its result
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class ArgumentReader(Protocol):
    rest: str | None  # once the arguments have ended, what it has read beyond them

    def feed(self, char: str) -> str: ...


class JsonReader:
    def __init__(self) -> None:
        self.rest: str | None = None
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    @property
    def is_within_value(self) -> bool:
        """Whether a string, an array or an object is open."""
        return self._depth > 0 or self._is_in_string

    def feed(self, char: str) -> str:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped = char == "\\"
            self._is_in_string = char != '"'
        else:
            self._is_in_string = char == '"'
            self._depth += (char in "{[") - (char in "}]")
        self.rest = None if self.is_within_value else ""
        return char


class KeywordReader:
    """It trusts the grammar of keyword_rules.py, but raises nothing whatever it is fed."""

    def __init__(self, syntax: KeywordSyntax, closing: str, bare_types: BareTypes) -> None:
        self.rest: str | None = None
        self._syntax = syntax
        self._closing = closing
        self._bare_types = bare_types
        self._written = "{"
        self._reading = self._arguments()
        next(self._reading)

    def feed(self, char: str) -> str:
        try:
            self._reading.send(char)
        except StopIteration as end:
            self.rest = end.value
        written = self._written
        self._written = ""
        return written

    def _arguments(self) -> Reading[str]:
        syntax = self._syntax
        lead = syntax.key_opening
        comma = ""
        held = ""
        while True:
            while lead.startswith(held):
                held += yield
            if not held.startswith(lead) or (not lead and self._closing.startswith(held)):
                self._written += "}"
                return held
            while not held.removeprefix(lead).endswith(syntax.assign):
                held += yield
            key = held.removeprefix(lead).removesuffix(syntax.assign)
            self._written += f"{comma}{_dump(key)}: "
            held = yield from self._value(self._bare_types.get(key, self._bare_types.get("")))
            lead = syntax.joiner + syntax.key_opening
            comma = ", "

    def _value(self, bare_types: frozenset[str] | None) -> Reading[str]:
        """Returns what it has read beyond the value's closing."""
        if bare_types:
            yield from self._bare(bare_types)
            return ""
        char = yield
        if char == "'":
            held = yield from self._single_quoted()
        else:
            held = yield from self._json(char)
        closing = self._syntax.value_closing
        while len(held) < len(closing):
            held += yield
        return held.removeprefix(closing)

    def _bare(self, types: frozenset[str]) -> Reading[None]:
        """Only what can be nothing but a string is passed on before its end."""
        closing = self._syntax.value_closing
        is_string = types == {"string"}
        self._written += '"' if is_string else ""
        parts = []
        held = ""
        while held != closing:
            held += yield
            start = 0 if held == closing else unfinished_start(held, closing)
            if is_string:
                self._written += _dump(held[:start])[1:-1]
            else:
                parts.append(held[:start])
            held = held[start:]
        self._written += '"' if is_string else _dump(_typed("".join(parts), types))

    def _single_quoted(self) -> Reading[str]:
        self._written += '"'
        while (char := (yield)) != "'":
            if char == "\\":
                char = yield
                char = ESCAPES.get(char, char)
            self._written += _dump(char)[1:-1]
        self._written += '"'
        return ""

    def _json(self, char: str) -> Reading[str]:
        for name, constant in PYTHON_CONSTANTS.items():
            if char == name[0]:
                self._written += _dump(constant)
                for _ in name[1:]:
                    yield
                return ""
        syntax = self._syntax
        followers = (
            [syntax.value_closing] if syntax.value_closing else [syntax.joiner, self._closing]
        )
        reader = JsonReader()
        while reader.is_within_value or not any(each.startswith(char) for each in followers):
            self._written += reader.feed(char)
            char = yield
        return char


def _typed(text: str, types: frozenset[str]) -> object:
    """What a bare value stands for, given that it may be a string."""
    try:
        value = PYTHON_CONSTANTS[text] if text in PYTHON_CONSTANTS else _load(text)
    except ValueError:
        return text
    return value if TYPE_NAMES[type(value)] in types - {"string"} else text


def _load(text: str) -> object:
    value = pydantic_core.from_json(text, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    return value


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
