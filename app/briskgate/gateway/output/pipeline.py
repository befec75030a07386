"""The one way from a model's output to a generation's deltas, for workers and upstreams alike."""

import asyncio
import logging
import time
from collections.abc import Sequence

from briskgate.errors import GenerationError, RequestError, TooLateError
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

    async def wait(self) -> None:
        """Returns once the generation has ended, and ends it when its deadline comes."""
        if not (due := self.generation.due):
            return await self.generation.wait()
        try:
            async with asyncio.timeout(due - time.perf_counter()):
                await self.generation.wait()
        except TimeoutError:
            self.generation.has_expired = True
            self.expire(self.choices, too_late())
        return None

    def expire(self, choices: list[Choice], refusal: TooLateError) -> None:
        """Ends these choices as they stand. A reply that has not begun is refused instead."""
        try:
            if not any(choice.has_begun for choice in self.choices):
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
        self.generation.fail(error)
