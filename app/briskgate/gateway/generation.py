"""One answer being made. Identical requests in flight all follow the same one."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal, Protocol, Self

from msgspec.structs import asdict, replace

from briskgate.errors import RequestError
from briskgate.gateway.events import (
    Completion,
    Counted,
    Delta,
    Event,
    PassedOver,
    Prompted,
    Sent,
    Started,
    StopReason,
    Usage,
)
from briskgate.gateway.folding import merge
from briskgate.gateway.offload import on_thread

INLINE_DELTAS = 20_000
Outcome = Literal["completed", "failed", "cancelled"]
Owed = tuple[Usage, Usage]  # what a request has used, and the part of that which a cache saved


class Follower(Protocol):
    def on_token(self, index: int, *, is_visible: bool) -> None: ...

    def on_end(self, outcome: Outcome) -> None: ...


class Generation:
    """Its backend gives it deltas and events, and all others only read it. It ends exactly once,
    and is cancelled when its last follower leaves."""

    def __init__(
        self,
        choices: int,
        dropped_turns: int = 0,
        *,
        prompt_tokens: int = 0,
        due: float | None = None,
        may_be_refused: bool = False,
        waits_in: Literal["queue", "upstream"] = "queue",
    ) -> None:
        self.choices = choices
        self.dropped_turns = dropped_turns
        self.prompt_tokens = prompt_tokens  # as submitted; `usage` has them from the first token
        self.due = due  # its deadline, by perf_counter
        self.may_be_refused = may_be_refused  # by its worker or upstream, up to its first token
        self.waits_in = waits_in  # for that token
        self.submitted_at = time.perf_counter()

        self.deltas: list[Delta] = []
        self.stop_reasons: list[StopReason] = []
        self.usage = Usage()
        self.started_at: float | None = None
        self.sent: Sent | None = None
        self.passed_over: list[PassedOver] = []
        self.is_hurried = False
        self.has_expired = False
        self.outcome: Outcome | None = None
        self.error: RequestError | None = None
        self.is_prompt_final = False

        # Each token costs one request its price, and the others that share it nothing. When the
        # payer leaves, another pays for the rest.
        self._payer: Follower | None = None
        self._paid = Usage()  # by earlier payers
        self.on_end: Callable[[], None] | None = None
        self._followers: set[Follower] = set()
        self._ended = asyncio.Event()

    @classmethod
    def replay(cls, completion: Completion) -> Self:
        """A generation that has already completed, from the response cache."""
        generation = cls(len(completion.choices), completion.dropped_turns)
        generation.usage = generation._paid = completion.usage
        generation.sent = completion.sent
        for choice in completion.choices:
            generation.push(choice)
        return generation

    def push(self, delta: Delta, tokens: int = 0, reasoning_tokens: int = 0) -> None:
        """Takes one delta per token, even when its text is held back."""
        self.usage.completion_tokens += tokens
        self.usage.reasoning_tokens += reasoning_tokens
        if is_visible := bool(delta.pieces or delta.logprobs or delta.stop_reason):
            self.deltas.append(delta)
        for follower in self._followers:
            follower.on_token(delta.index, is_visible=is_visible)
        if delta.stop_reason:
            self.stop_reasons.append(delta.stop_reason)
            if len(self.stop_reasons) == self.choices:
                self._end("completed")

    def emit(self, event: Event) -> None:
        if self.outcome:
            return
        match event:
            case Usage():
                for name, count in asdict(event).items():
                    if count:
                        setattr(self.usage, name, getattr(self.usage, name) + count)
            case Counted(usage):
                self.usage = usage
            case Prompted():
                self.prompt_tokens, self.dropped_turns = event
            case Started(at):
                self.started_at = self.started_at or at
            case Sent():
                self.sent = event
                self.prompt_tokens = event.prompt_tokens
                self.dropped_turns = event.dropped_turns
            case PassedOver():
                self.passed_over.append(event)
            case "hurried":
                self.is_hurried = True
            case "expired":
                self.has_expired = True
            case RequestError():
                self.error = event
                self._end("failed")

    def follow(self, follower: Follower) -> None:
        self._payer = self._payer or follower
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

    def finalize_prompt(self) -> None:
        """A client has been told how many turns were dropped, so no more may be."""
        self.is_prompt_final = True

    def owed_by(self, follower: Follower, *, is_last: bool = False) -> Owed:
        """Before its first token that is the prompt, which was being computed."""
        usage = self.usage
        if not usage.prompt_tokens + usage.completion_tokens:
            usage = Usage(prompt_tokens=self.prompt_tokens)
        self._payer = self._payer or follower
        if self._payer is not follower:
            return usage, usage
        paid = self._paid
        if is_last:
            self._payer = None
            self._paid = replace(usage)
        return usage, paid

    async def wait(self) -> None:
        """Returns once it has ended, whatever the outcome."""
        await self._ended.wait()

    async def completion(self) -> Completion:
        """Once it has ended. Many choices can have a million deltas between them."""
        is_long = len(self.deltas) > INLINE_DELTAS
        choices = await on_thread(merge, self.deltas) if is_long else merge(self.deltas)
        return Completion(choices, self.usage, self.dropped_turns, self.sent)

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._ended.set()
        while self._followers:
            self._followers.pop().on_end(outcome)
        if self.on_end:
            self.on_end()
