"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Lark:
    def __init__(self, markers: Mapping[str, int]) -> None:
        """Each of the `markers` is a token of its own, and must be written as that token."""
        self.lines: list[str] = []
        self._markers = markers
        longest_first = sorted(markers, key=len, reverse=True)
        self._any_marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[str, str] = {}  # by body
        self._count = 0

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Takes back the rules that were added within it, if it raises."""
        lines = len(self.lines)
        names = len(self._names)
        try:
            yield
        except Exception:
            del self.lines[lines:]
            while len(self._names) > names:
                self._names.popitem()
            raise

    def new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def rule(self, body: str, options: str = "") -> str:
        """Returns its name. Equal rules share one."""
        if (name := self._names.get(options + body)) is None:
            name = self._names[options + body] = self.new_name()
            self.lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, syntax: str) -> str:
        parts = filter(None, self._any_marker.split(syntax))
        return " ".join(f"<[{self._markers[p]}]>" if p in self._markers else text(p) for p in parts)

    def any_text_until(self, end: str) -> str:
        """A rule for any text, up to and with the first `end`."""
        if not self._any_marker.search(end):
            return self.rule("/(?s:.*)/", f"[suffix={text(end)}]")
        free = self.terminal(f"/(?s:.*)/ & ~(/(?s:.*)/ {text(end)} /(?s:.*)/)")
        return self.rule(f"{free} {self.literal(end)}")

    def terminal(self, body: str) -> str:
        if (name := self._names.get(f"terminal {body}")) is None:
            name = self._names[f"terminal {body}"] = self.new_name().upper()
            self.lines.append(f"{name}: {body}")
        return name


def text(literal: str) -> str:
    """Exactly this text, even if it spells a marker."""
    return json.dumps(literal, ensure_ascii=False) if literal else ""
