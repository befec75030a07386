"""The parent's side: runs local models' work for one front."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from briskgate.errors import shutting_down
from briskgate.gateway.events import Counted, Delta, Event, Prompted, Started
from briskgate.gateway.generation import Generation, Outcome
from briskgate.gateway.models.backend import Backend, Job
from briskgate.gateway.models.catalog import Catalog
from briskgate.protocol import Sampling, Task
from briskgate.telemetry.trace import Trace, active

STATE_SECONDS = 0.1


class State(NamedTuple):
    key: int  # of its backend, which a reload may replace under the same name
    has_started: bool
    is_ready: bool
    task: Task | None
    stated_context: int | None


class Loaded(NamedTuple):
    fingerprint: str
    context: int
    template_date: str | None
    default_sampling: Sampling | None


class Asker(NamedTuple):
    """What a request's trace says, for the fair sharing of threads."""

    tenant: str
    input_bytes: int


class ModelHost:
    def __init__(self, catalog: Catalog, catch_up: Callable[[], Awaitable[None]]) -> None:
        """`catch_up` reads the notices of erasures, which workers must have had first."""
        self._catalog = catalog
        self._catch_up = catch_up
        self._held: dict[int, Backend] = {}

    async def hold(self, name: str) -> AsyncIterator[State]:
        """Yields each change. Meanwhile no reload closes the backend."""
        backend = next(each for each in self._catalog.backends if each.name == name)
        key = id(asyncio.current_task())
        self._held[key] = backend
        backend.holders += 1
        last = None
        try:
            while True:
                has_started = self._catalog.has_started
                state = State(
                    key, has_started, backend.is_ready, backend.task, backend.stated_context
                )
                if state != last:
                    yield (last := state)
                await asyncio.sleep(STATE_SECONDS)
        finally:
            backend.holders -= 1
            del self._held[key]

    async def use(self, key: int) -> AsyncIterator[Loaded]:
        backend = self._backend(key)
        async with backend.use():
            date = backend.template_date if backend.task == "generate" else None
            yield Loaded(backend.fingerprint, backend.context, date, backend.default_sampling)
            await asyncio.Future()

    async def work(self, key: int, asker: Asker, method: str, *arguments: object) -> Any:
        """For the methods of a backend that give one result."""
        backend = self._backend(key, asker)
        async with backend.use():
            return await getattr(backend, method)(*arguments)

    async def generate(
        self, key: int, asker: Asker, job: Job
    ) -> AsyncIterator[list[Event | Delta]]:
        backend = self._backend(key, asker)
        await self._catch_up()
        async with backend.use():
            job = await backend.triage(job)
            generation = backend.submit(job, await backend.encode(job))
        follower = _Follower(generation)
        generation.follow(follower)
        try:
            yield [Prompted(generation.prompt_tokens, generation.dropped_turns)]
            while not follower.has_told_all:
                yield await follower.news()
        finally:
            generation.leave(follower)

    def _backend(self, key: int, asker: Asker | None = None) -> Backend:
        if asker:
            facts: dict[str, str | int | float] = {"tenant": asker.tenant}
            active.set(Trace(input_bytes=asker.input_bytes, facts=facts))
        if not (backend := self._held.get(key)):
            raise shutting_down()
        return backend


class _Follower:
    """Tells of a generation in the events and deltas that would make another like it."""

    def __init__(self, generation: Generation) -> None:
        self.has_told_all = False
        self._generation = generation
        self._deltas: list[Delta] = []  # one for each token, so that the front can time them
        self._told = 0  # of the generation's deltas
        self._changed = asyncio.Event()

    def on_token(self, index: int, *, is_visible: bool) -> None:
        visible = self._generation.deltas[self._told :]
        self._told += len(visible)
        self._deltas += visible or [Delta(index)]
        self._changed.set()

    def on_end(self, outcome: Outcome) -> None:
        self._changed.set()

    async def news(self) -> list[Event | Delta]:
        await self._changed.wait()
        self._changed.clear()
        generation = self._generation
        news: list[Event | Delta] = [Counted(replace(generation.usage))]
        if generation.started_at:
            news.append(Started(generation.started_at))
        if generation.is_hurried:
            news.append("hurried")
        if generation.has_expired:
            news.append("expired")
        news += self._deltas
        self._deltas = []
        self.has_told_all = generation.outcome is not None
        return [*news, generation.error] if generation.error else news
