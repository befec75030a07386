"""What happened to one request, and when. Its header, metrics, log line and spans all read this."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Stage = Literal["load", "store", "match", "tokenize", "queue", "prefill", "decode", "upstream"]
Outcome = Literal["completed", "cancelled", "invalid", "shed", "failed"]
MAX_TEXT = 2000  # characters of an error
SHED_REASONS = (
    *("queue_full", "latency_target", "deadline_unreachable"),
    *("rate_limit_exceeded", "daily_budget_exceeded", "upstream_busy"),
    *("daily_budget_reserved", "monthly_budget_exceeded", "monthly_budget_reserved"),
    "too_many_bytes",
)


class Fault(NamedTuple):
    status: int  # that it would have had, if it came after a stream's 200
    code: str | None
    message: str
    is_upstreams: bool = False  # then its message may quote the request


@dataclass(slots=True)
class Trace:
    id: str = ""
    started: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    model: str = ""  # a served name, never what the client typed
    status: int | None = None  # None if the client left first
    fault: Fault | None = None
    is_cancelled: bool = False
    input_bytes: int = 0  # of its body, and of the history that it has read
    held_bytes: int = 0  # of those, what counts against the limit on bytes in flight
    intervals: list[tuple[Stage, float, float]] = field(default_factory=list)  # by perf_counter
    facts: dict[str, str | int | float] = field(default_factory=dict)  # none is users' text
    texts: dict[str, object] | None = None  # users' text, gathered only if it is to be logged
    onward_headers: dict[str, str] = field(default_factory=dict)  # for upstreams

    @property
    def tenant(self) -> str:
        return str(self.facts.get("tenant", ""))

    @property
    def outcome(self) -> Outcome:
        if not self.fault:
            return "cancelled" if self.is_cancelled else "completed"
        if self.fault.code in SHED_REASONS:
            return "shed"
        return "failed" if self.fault.status >= 500 else "invalid"

    def note(self, stage: Stage, start: float, end: float) -> None:
        self.intervals.append((stage, start, end))

    def seconds_by_stage(self) -> dict[Stage, float]:
        totals: dict[Stage, float] = {}
        for stage, start, end in self.intervals:
            totals[stage] = totals.get(stage, 0.0) + end - start
        return totals


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace:
    """Outside a request, or in a task that has outlived one, a blank that nobody reads."""
    trace = active.get()
    return trace if trace and not trace.ended else Trace()


class Timed:
    """Charges the time within it to a stage of the current request."""

    __slots__ = ("_stage", "_start")

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        current_trace().note(self._stage, self._start, time.perf_counter())
