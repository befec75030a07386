"""One answer being made. Identical requests in flight all follow the same one."""

import asyncio
import time
from typing import Literal, Protocol, Self

from briskgate.errors import RequestError
from briskgate.gateway.events import Completion, Delta, StopReason, Usage, merge
from briskgate.gateway.offload import on_thread

INLINE_DELTAS = 20_000
Outcome = Literal["completed", "failed", "cancelled"]


class Follower(Protocol):
    def on_token(self, index: int, *, is_visible: bool) -> None: ...

    def on_end(self, outcome: Outcome) -> None: ...


class Generation:
    """Ends exactly once, and is cancelled when its last follower leaves."""

    def __init__(
        self,
        choices: int,
        dropped_turns: int = 0,
        *,
        prompt_tokens: int = 0,
        due: float | None = None,
        may_be_refused: bool = False,
        is_relayed: bool = False,
    ) -> None:
        self.choices = choices
        self.dropped_turns = dropped_turns
        self.prompt_tokens = prompt_tokens  # as submitted; `usage` has them from the first token
        self.due = due  # its deadline, by perf_counter
        self.may_be_refused = may_be_refused  # by its worker or upstream, up to its first token
        self.is_relayed = is_relayed  # from an upstream
        self.submitted_at = time.perf_counter()

        self.deltas: list[Delta] = []
        self.stop_reasons: list[StopReason] = []
        self.usage = Usage()
        # Each token costs one request its price, and the others that share it nothing. When the
        # payer leaves, another pays for the rest.
        self.payer: Follower | None = None
        self.paid = Usage()  # by earlier payers
        self.started_at: float | None = None  # of its first step on a worker
        self.restored_tokens = 0  # of the cached ones, those that came from Redis
        self.has_expired = False  # its deadline came while it was running
        self.is_admitted = False  # an upstream has taken it, though it may not have spoken yet
        self.has_sent_headers = False  # to a client, so no more turns may be dropped
        self.dropped_fields: list[str] = []  # of the request, since the upstream refused them
        self.is_hurried = False  # its deadline closed a thought
        self.outcome: Outcome | None = None
        self.error: RequestError | None = None
        self._followers: set[Follower] = set()
        self._ended = asyncio.Event()

    @classmethod
    def replay(cls, completion: Completion) -> Self:
        """A generation that has already completed, from the response cache."""
        generation = cls(len(completion.choices), completion.dropped_turns)
        generation.usage = generation.paid = completion.usage
        for choice in completion.choices:
            generation.push(choice)
        return generation

    def follow(self, follower: Follower) -> None:
        if self.deltas:
            follower.on_token(self.deltas[-1].index, is_visible=True)
        if self.outcome:
            follower.on_end(self.outcome)
        else:
            self._followers.add(follower)

    def leave(self, follower: Follower) -> None:
        self._followers.discard(follower)
        if not self._followers and not self.outcome:
            self._end("cancelled")

    def push(self, delta: Delta) -> None:
        """Takes one delta per token, even when its text is held back."""
        has_text = delta.text or delta.reasoning or delta.calls
        is_visible = bool(has_text or delta.logprobs or delta.stop_reason or delta.extras)
        if is_visible:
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

    async def wait(self) -> None:
        """Returns once it has ended, whatever the outcome."""
        await self._ended.wait()

    def completion(self) -> Completion:
        return Completion(merge(self.deltas), self.usage, self.dropped_turns)

    async def whole_completion(self) -> Completion:
        """Once it has ended. Many choices can have a million deltas between them."""
        is_long = len(self.deltas) > INLINE_DELTAS
        return await on_thread(self.completion) if is_long else self.completion()

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._ended.set()
        while self._followers:
            self._followers.pop().on_end(outcome)
