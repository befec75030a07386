"""A front's side: a local model whose workers are the parent's."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from briskgate.errors import RequestError, UnavailableError, shutting_down
from briskgate.gateway.events import Delta
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Checked, Job, PoolingJob, Prefill, Preview, Status
from briskgate.gateway.models.on_workers import OnWorkers
from briskgate.gateway.models.shared.host import Asker, Loaded, State
from briskgate.gateway.pooling import Embedding, EmbedRequest, Ranking, RerankRequest
from briskgate.gateway.request import Request
from briskgate.link import Link
from briskgate.protocol import Sampling, Task
from briskgate.settings import ModelEntry
from briskgate.tasks import cancel_all
from briskgate.telemetry.trace import current_trace


class SharedBackend(OnWorkers[None]):
    _loaded: Loaded  # once it has been in use

    def __init__(self, entry: ModelEntry, parent: Link) -> None:
        super().__init__(entry)
        self._parent = parent
        self._state = State(0, False, False, entry.task, entry.max_context)
        self._has_started = asyncio.Event()
        self._holding: asyncio.Task[None] | None = None
        self._running: dict[Generation, asyncio.Task[None]] = {}

    @property
    def is_busy(self) -> bool:
        return super().is_busy or bool(self._running)

    async def check(self) -> Checked:
        return Checked("on the parent's workers")

    async def start(self) -> None:
        self._holding = asyncio.create_task(self._hold())
        await self._has_started.wait()

    async def close(self) -> None:
        for generation in list(self._running):
            generation.emit(shutting_down())
        await asyncio.gather(*self._running.values())
        await cancel_all([self._holding])

    @property
    def is_ready(self) -> bool:
        return self._state.is_ready

    def status(self) -> Status:
        return Status()

    @property
    def task(self) -> Task | None:
        return self._state.task

    @property
    def stated_context(self) -> int | None:
        return self._state.stated_context

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        if not self._state.key:
            raise UnavailableError(f"{self.name} is still loading.", code="model_loading")
        async with self._parent.stream("use", self._state.key) as answers:
            self._loaded = await anext(answers)
            yield

    @property
    def fingerprint(self) -> str:
        return self._loaded.fingerprint

    @property
    def context(self) -> int:
        return self._loaded.context

    @property
    def template_date(self) -> str | None:
        return self._loaded.template_date

    def is_greedy(self, request: Request) -> bool:
        return request.sampling.over(self._loaded.default_sampling or Sampling()).is_greedy

    async def encode(self, job: Job) -> None:
        """The parent does, and what it refuses comes as the generation's error."""

    def submit(self, job: Job, encoded: None) -> Generation:
        generation = Generation(job.request.choices, due=job.due, may_be_refused=True)
        following = asyncio.create_task(self._follow(job._replace(requested=None), generation))
        self._running[generation] = asyncio.create_task(self._run(generation, following))
        return generation

    async def preview(self, job: Job) -> Preview:
        return Preview(*await self._work("preview", job))

    async def count_tokens(self, request: Request) -> int:
        return int(await self._work("count_tokens", request))

    async def prefill(self, job: Job) -> Prefill:
        return Prefill(*await self._work("prefill", job))

    async def embed(
        self, request: EmbedRequest, places: list[int], job: PoolingJob
    ) -> list[Embedding]:
        return list(await self._work("embed", request, places, job))

    async def rerank(self, request: RerankRequest, job: PoolingJob) -> Ranking:
        return Ranking(*await self._work("rerank", request, job))

    async def _work(self, method: str, *arguments: object) -> Any:
        return await self._parent.call("work", self._state.key, _asker(), method, *arguments)

    async def _hold(self) -> None:
        with contextlib.suppress(RequestError):  # the parent has gone, and this process follows it
            async with self._parent.stream("hold", self.name) as states:
                async for state in states:
                    self._state = state
                    if state.has_started:
                        self._has_started.set()

    async def _run(self, generation: Generation, following: asyncio.Task[None]) -> None:
        await generation.wait()
        await cancel_all([following])
        del self._running[generation]

    async def _follow(self, job: Job, generation: Generation) -> None:
        try:
            async with self._parent.stream("generate", self._state.key, _asker(), job) as stream:
                async for news in stream:
                    for each in news:
                        if not isinstance(each, Delta):
                            generation.emit(each)
                        elif not generation.outcome:
                            generation.push(each)
        except RequestError as error:
            generation.emit(error)


def _asker() -> Asker:
    trace = current_trace()
    return Asker(trace.tenant, trace.input_bytes)
