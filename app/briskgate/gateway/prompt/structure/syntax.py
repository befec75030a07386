"""How a model writes tool calls, learnt by giving its template some to render."""

import json
import re
from collections.abc import Callable
from itertools import chain, takewhile
from typing import NamedTuple

from briskgate.chat.messages import Json

Render = Callable[[list[Json], list[Json]], str]  # messages, tools
MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
QUOTES = ("", '"', "'")
NAME = "probe_tool"


class KeywordSyntax(NamedTuple):
    """For arguments that are not a JSON object, but tags or as in Python. Each is
    `key_opening KEY assign VALUE value_closing`, with `joiner` between one and the next."""

    key_opening: str
    assign: str
    value_closing: str
    joiner: str
    quote: str  # around a string. With none, a string is bare, and runs up to `value_closing`


class CallSyntax(NamedTuple):
    """opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing"""

    opening: str
    middle: str
    closing: str
    separator: str | None  # None if a reply can hold only one call
    keywords: KeywordSyntax | None = None  # None if the arguments are JSON, or in braces
    quote: str = ""  # the control token around a string, if they are as in brace_rules.py
    variants: tuple[tuple[str, str], ...] = ()  # other ways to write the opening and the middle
    other_marker: str = ""  # that some models of its family write in place of the marker

    @property
    def marker(self) -> str | None:
        """What announces calls. Without one, they are known only by opening the reply."""
        return match[0] if (match := MARKER.match(self.opening)) else None

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.marker, self.other_marker)))

    @property
    def middles(self) -> dict[str, list[str]]:
        """Those that may follow each opening."""
        found: dict[str, list[str]] = {}
        for opening, middle in ((self.opening, self.middle), *self.variants):
            found.setdefault(opening, []).append(middle)
        return found

    @property
    def literals(self) -> list[str]:
        own = (
            self.opening,
            self.middle,
            self.closing,
            self.separator,
            self.quote,
            self.other_marker,
        )
        return list(filter(None, chain(own, self.keywords or (), *self.variants)))


def learn_syntax(render: Render) -> CallSyntax | None:
    """None unless the template shows the model its tools, and writes calls in a known shape."""
    probe = _Probe(render)
    return _learn_json(probe) or _learn_keywords(probe)


def with_probe_tool(render: Render, messages: list[Json]) -> str:
    """Their prompt with one tool on offer. Empty if the template refuses them."""
    field = {"probe_key": {"type": "string", "description": "A key."}}
    schema = {"type": "object", "properties": field, "required": ["probe_key"]}
    function = {"name": NAME, "description": "A probe.", "parameters": schema}
    try:
        return render(messages, [{"type": "function", "function": function}])
    except Exception:  # a template is a program, and may refuse in any way
        return ""


class _Probe:
    def __init__(self, render: Render) -> None:
        self._render = render
        before, found, ending = self._answer(content="probe_text").partition("probe_text")
        self._frame = None
        if found and NAME in before:
            self._frame = rf"{re.escape(before.rstrip())}\s*(.*?)\s*{re.escape(ending.strip())}\s*"

    def between(self, calls: list[Json], *landmarks: str) -> tuple[str, ...]:
        """The text around these landmarks in a reply whose calls have these arguments, or ()."""
        made = [
            {"id": "call00000", "type": "function", "function": {"name": NAME, "arguments": each}}
            for each in calls
        ]
        reply = self._answer(content="", tool_calls=made)
        if not (self._frame and (framed := re.fullmatch(self._frame, reply, re.DOTALL))):
            return ()
        pattern = "(.+?)" + "(.*?)".join(map(re.escape, landmarks)) + "(.*)"
        match = re.fullmatch(pattern, framed[1], re.DOTALL)
        return match.groups() if match and "probe_" not in "".join(match.groups()) else ()

    def _answer(self, **fields: object) -> str:
        messages: list[Json] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", **fields},
        ]
        return with_probe_tool(self._render, messages)


def _learn_json(probe: _Probe) -> CallSyntax | None:
    arguments = {"probe_key": "probe_value"}
    landmarks = (NAME, json.dumps(arguments))
    if not (one := probe.between([arguments], *landmarks)) or not one[1]:
        return None
    opening, middle, closing = one
    two = probe.between([arguments] * 2, *landmarks * 2)
    return CallSyntax(opening, middle, closing, separator=two[2] if two else None)


def _learn_keywords(probe: _Probe) -> CallSyntax | None:
    empty = probe.between([{}], NAME)
    string = probe.between([{"probe_a": "probe_value"}], NAME, "probe_a", "probe_value")
    numbers = probe.between(
        [{"probe_a": 111, "probe_b": 222}], NAME, "probe_a", "111", "probe_b", "222"
    )
    if not (empty and string and numbers):
        return None
    opening, to_first_key, assign, to_next_key, _, after_last = numbers
    middle = _common_start(to_first_key, empty[1])
    key_opening = to_first_key.removeprefix(middle)
    closing = empty[1].removeprefix(middle)
    value_closing = after_last.removesuffix(closing)
    joiner = to_next_key.removeprefix(value_closing).removesuffix(key_opening)
    quote = string[2].removeprefix(assign)
    is_consistent = (
        after_last == value_closing + closing
        and to_next_key == value_closing + joiner + key_opening
        and string[3] == quote + after_last
    )
    if not (is_consistent and assign and closing and quote in QUOTES and (quote or value_closing)):
        return None
    two = probe.between([{}, {}], NAME, NAME)
    separator = two[1].removeprefix(middle) if two else None
    keywords = KeywordSyntax(key_opening, assign, value_closing, joiner, quote)
    return CallSyntax(opening, middle, closing, separator, keywords)


def _common_start(one: str, other: str) -> str:
    """It does not end within a tag, which may be a token."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return re.sub(r"<[^<>]*$", "", "".join(char for char, _ in pairs))
