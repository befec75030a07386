"""The one way from a model's output to a generation's deltas, for workers and upstreams alike."""

import asyncio
import logging
import time
from collections.abc import Sequence

from briskgate.errors import GenerationError, RequestError, TooLateError, no_first_token
from briskgate.gateway.generation import Generation
from briskgate.gateway.output.calls import new_parser
from briskgate.gateway.output.choice import Choice
from briskgate.gateway.output.reasoning import ThoughtParser
from briskgate.gateway.output.stopping.deadline import too_late
from briskgate.gateway.output.stopping.regex import TimeBudget
from briskgate.gateway.prompt.structure.grammar import Structure
from briskgate.gateway.prompt.thoughts import ThoughtStart, ThoughtSyntax
from briskgate.gateway.request import Request

log = logging.getLogger(__name__)


class Pipeline:
    """Its source adds each piece of output to one of `choices`, and hands errors to `fail`."""

    def __init__(
        self,
        request: Request,
        generation: Generation,
        structure: Structure | None = None,
        echoes: Sequence[str] = (),
        thought: tuple[ThoughtSyntax, ThoughtStart] | None = None,
    ) -> None:
        """With a `structure`, calls are parsed out of the text, and with a `thought` that is too.

        `echoes` has one per prompt.
        """
        self.generation = generation
        regex_budget = TimeBudget()  # shared, so that a higher `n` buys no more time
        self.choices = [
            Choice(
                index,
                request,
                generation,
                regex_budget,
                thought_parser=ThoughtParser(*thought) if thought else None,
                parser=new_parser(structure) if structure else None,
                echo=echoes[index // request.n] if echoes else "",
            )
            for index in range(generation.choices)
        ]

    async def wait(self, first_token_seconds: float | None = None) -> None:
        """Returns once the generation has ended. It ends it when its deadline comes, and fails it
        if it has not begun within so many seconds."""
        loop = asyncio.get_running_loop()
        timers = []
        if due := self.generation.due:
            timers.append(loop.call_later(due - time.perf_counter(), self._on_deadline))
        if first_token_seconds:
            timers.append(loop.call_later(first_token_seconds, self._give_up, first_token_seconds))
        try:
            await self.generation.wait()
        finally:
            for timer in timers:
                timer.cancel()

    def expire(self, choices: list[Choice], refusal: TooLateError) -> None:
        """Ends these choices as they stand. A reply that has not begun is refused instead."""
        try:
            if not self._has_begun:
                raise refusal
            for choice in choices:
                choice.expire()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Fails this generation alone, whatever the error. One that is a bug is logged."""
        if not isinstance(error, RequestError):
            log.error("A reply could not be decoded", exc_info=error)
            error = GenerationError("Internal error. The server's log has the cause.")
        self.generation.emit(error)

    @property
    def _has_begun(self) -> bool:
        return any(choice.has_begun for choice in self.choices)

    def _on_deadline(self) -> None:
        self.generation.emit("expired")
        self.expire(self.choices, too_late())

    def _give_up(self, seconds: float) -> None:
        if not self._has_begun:
            self.fail(no_first_token(seconds))
