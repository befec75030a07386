"""A gateway in the test's own process, with models whose every step the test takes by hand."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock

from briskgate.chat.messages import Chat, Message
from briskgate.gateway.gateway import Call, Gateway
from briskgate.gateway.generation import Generation
from briskgate.gateway.history.labels import labels_of
from briskgate.gateway.models.backend import Backend, Status
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.occupancy import Occupancy
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.request import Request
from briskgate.settings import ModelEntry, Settings
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics

PROMPT_TOKENS = 7


class ManualBackend(Backend):
    """Set `hang_at` to "load" or "encode", or `error` to one for `submit` to raise."""

    fingerprint = "manual"
    context = 1024
    is_ready = True

    def __init__(self, name, **settings):
        super().__init__(ModelEntry(model=name, **settings))
        self.hang_at = None
        self.is_hanging = asyncio.Event()
        self.error = None
        self.users = 0
        self.jobs = []
        self.pipelines = []

    async def start(self):
        pass

    async def close(self):
        for pipeline in self.pipelines:
            pipeline.fail(RuntimeError("The test left a reply running."))

    async def check(self):
        raise NotImplementedError

    async def embed(self, request, places, job):
        raise NotImplementedError

    async def rerank(self, request, job):
        raise NotImplementedError

    def status(self):
        return Status()

    def is_greedy(self, request):
        return True

    @asynccontextmanager
    async def use(self):
        self.users += 1
        try:
            await self._pass("load")
            yield
        finally:
            self.users -= 1

    async def encode(self, job):
        await self._pass("encode")

    async def preview(self, job):
        raise NotImplementedError

    def submit(self, job, encoded):
        if self.error:
            raise self.error
        generation = Generation(job.request.choices, prompt_tokens=PROMPT_TOKENS, due=job.due)
        self.jobs.append(job)
        self.pipelines.append(Pipeline(job.request, generation))
        return generation

    def say(self, text, end=None):
        """Adds a token to the newest reply."""
        pipeline = self.pipelines[-1]
        pipeline.generation.usage.prompt_tokens = PROMPT_TOKENS
        pipeline.choices[0].add(text, [], [], end)

    async def _pass(self, stage):
        if self.hang_at == stage:
            self.is_hanging.set()
            await asyncio.Future()


@asynccontextmanager
async def manual_gateway(folder, *backends, tokens_per_minute=None):
    settings = Settings(data_dir=folder, tokens_per_minute=tokens_per_minute or [])
    by_name = {backend.name: backend for backend in backends}
    maker = SimpleNamespace(make=lambda entry, _: by_name[entry.served_name], close=AsyncMock())
    catalog = Catalog(maker, [backend.entry for backend in backends])
    gateway = Gateway(settings, catalog, Stores(settings, labels_of), None, Metrics(), Occupancy())
    await gateway.start()
    try:
        yield gateway
    finally:
        await gateway.close()


def call(text="hi", continuation=None, **fields):
    request = Request(prompts=[Chat([Message.of("user", text)])], **fields)
    return Call("shop", "main", request, time.perf_counter(), continuation=continuation)


async def read(reply):
    return "".join([delta.text async for deltas in reply.stream() for delta in deltas])
