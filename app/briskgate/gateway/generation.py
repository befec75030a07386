"""One answer being made. Identical requests in flight all listen to the same one."""

import time
from collections.abc import Callable
from typing import Literal, Protocol, Self

from briskgate.errors import RequestError
from briskgate.gateway.events import Completion, Delta, StopReason, Usage, merge

Outcome = Literal["completed", "failed", "cancelled"]


class Follower(Protocol):
    def on_token(self, index: int, *, is_visible: bool) -> None: ...

    def end(self, outcome: Outcome) -> None: ...


class Generation:
    """Ends exactly once, and is cancelled when its last follower leaves."""

    def __init__(self, choices: int, dropped_turns: int) -> None:
        self.choices, self.dropped_turns, self.usage = choices, dropped_turns, Usage()
        self.deltas: list[Delta] = []
        self.outcome: Outcome | None = None
        self.error: RequestError | None = None
        self.on_end: list[Callable[[], object]] = []
        self.has_deadline = False  # which would be too early for a later request
        self.may_be_refused = False  # by its worker, up to its first token
        self.stop_reasons: list[StopReason] = []
        self.is_relayed = False  # from an upstream
        self.submitted_at = time.perf_counter()
        self.started_at: float | None = None  # by its worker; known from its first token
        self.restored_tokens = 0  # of the cached ones, those that came from Redis
        self._followers: set[Follower] = set()

    @classmethod
    def replay(cls, completion: Completion) -> Self:
        generation = cls(len(completion.choices), completion.dropped_turns)
        generation.deltas, generation.usage = completion.choices, completion.usage
        generation.outcome = "completed"
        generation.stop_reasons = [c.stop_reason for c in completion.choices if c.stop_reason]
        return generation

    def follow(self, follower: Follower) -> None:
        if self.deltas:
            follower.on_token(self.deltas[-1].index, is_visible=True)
        if self.outcome:
            follower.end(self.outcome)
        else:
            self._followers.add(follower)

    def leave(self, follower: Follower) -> None:
        self._followers.discard(follower)
        if not self._followers and not self.outcome:
            self._end("cancelled")

    def push(self, delta: Delta) -> None:
        """Takes one delta per token, even when its text is held back."""
        if is_visible := bool(delta.text or delta.logprobs or delta.calls or delta.stop_reason):
            self.deltas.append(delta)
        for follower in self._followers:
            follower.on_token(delta.index, is_visible=is_visible)
        if delta.stop_reason:
            self.stop_reasons.append(delta.stop_reason)
            if len(self.stop_reasons) == self.choices:
                self._end("completed")

    def fail(self, error: RequestError) -> None:
        if not self.outcome:
            self.error = error
            self._end("failed")

    def completion(self) -> Completion:
        return Completion(merge(self.deltas), self.usage, self.dropped_turns)

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        try:
            while self.on_end:
                self.on_end.pop()()
        finally:
            while self._followers:
                self._followers.pop().end(outcome)
