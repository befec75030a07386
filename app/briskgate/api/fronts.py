"""The parent's view of its fronts. A server of one process has none."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from briskgate.errors import UnavailableError
from briskgate.link import Link
from briskgate.settings import ModelEntry, Settings
from briskgate.telemetry.merging import Readings, add_counts

ANSWER_SECONDS = 5  # after which a front is left out, so that one which hangs hangs nothing else


@dataclass(eq=False)
class Front:
    pid: int
    link: Link
    connections: int = 0  # that it has been dealt
    has_started: bool = False  # its models have
    readings: Readings = field(default_factory=dict)  # the last that it gave

    async def read_metrics(self) -> None:
        self.readings = await self.link.call("readings")


class Fronts:
    def __init__(self, settings: Settings) -> None:
        self.wanted = 0
        self.members: list[Front] = []
        # What a new front is to serve, since by then the files may be broken or half written.
        self.settings = settings
        self.is_open = True
        self.models: list[ModelEntry] = []
        self._counts_of_ended: Readings = {}

    def remove(self, front: Front) -> None:
        self.members.remove(front)
        self._counts_of_ended = add_counts(self._counts_of_ended, front.readings)

    async def ask(self, name: str, *arguments: object) -> list[Any]:
        """The answers of those that give one."""

        async def answers_of(front: Front) -> list[Any]:
            with contextlib.suppress(TimeoutError, UnavailableError):
                return [await asyncio.wait_for(front.link.call(name, *arguments), ANSWER_SECONDS)]
            return []

        return [
            each for one in await asyncio.gather(*map(answers_of, self.members)) for each in one
        ]

    async def are_ready(self) -> bool:
        """One that is being replaced does not count, as long as there is another."""
        states = [each for each in await self.ask("is_ready") if each is not None]
        return not self.wanted or (bool(states) and all(states))

    async def readings(self) -> list[Readings]:
        reading = (asyncio.wait_for(each.read_metrics(), ANSWER_SECONDS) for each in self.members)
        await asyncio.gather(*reading, return_exceptions=True)
        return [self._counts_of_ended, *(each.readings for each in self.members)]

    def set_access(self, settings: Settings, *, is_open: bool) -> None:
        self.settings = settings
        self.is_open = is_open
        for each in self.members:
            each.link.tell("set_access", settings, is_open)

    async def set_models(self, models: list[ModelEntry]) -> None:
        self.models = models
        updates = (each.link.call("set_models", models) for each in self.members)
        await asyncio.gather(*updates, return_exceptions=True)  # one that ends is made anew
