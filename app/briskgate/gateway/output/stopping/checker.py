"""Passes a reply's text on until a rule ends it. Offsets count characters from its start."""

from typing import NamedTuple, Protocol

from briskgate.gateway.events import StopReason


class Cut(NamedTuple):
    decided_at: int  # how much text it took to know
    end: int  # of the text that is kept
    reason: StopReason
    sequence: str = ""  # the stop sequence, if that is the reason


class Rule(Protocol):
    @property
    def held(self) -> int:
        """How many of the last characters a later cut might remove."""

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        """The first cut that this piece decides."""


class StopChecker:
    """The cut that is decided first wins, so the result does not depend on how the text was split,
    and nothing is passed on that a later cut would remove."""

    def __init__(self, rules: list[Rule]) -> None:
        self.sequence: str | None = None  # the stop sequence that ended it
        self._rules = rules
        self._unsent = ""
        self._sent = 0

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, StopReason | None]:
        if not self._rules:
            return piece, None
        self._unsent += piece
        if cuts := [cut for rule in self._rules if (cut := rule.feed(piece, may_stop=may_stop))]:
            first = min(cuts)
            self.sequence = first.sequence or None
            return self.finish(first.end), first.reason
        held = max((rule.held for rule in self._rules), default=0)
        return self._take(len(self._unsent) - held), None

    def finish(self, end: int | None = None) -> str:
        """What was held back, up to `end`."""
        text = self._take(len(self._unsent) if end is None else end - self._sent)
        self._unsent = ""
        return text

    def _take(self, count: int) -> str:
        text = self._unsent[: max(count, 0)]
        self._unsent = self._unsent[len(text) :]
        self._sent = self._sent + len(text)
        return text
