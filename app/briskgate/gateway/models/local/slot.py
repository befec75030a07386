"""Loads and unloads one local model: at the start, or if it is lazy, as requests come and go."""

import asyncio
import contextvars
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal, cast

from briskgate.errors import (
    RequestError,
    StartupError,
    UnavailableError,
    queue_full,
    shutting_down,
)
from briskgate.gateway.models.local.load_log import log_load, suggest_draft
from briskgate.gateway.models.local.memory import MemoryBudget
from briskgate.gateway.models.local.sequences import warming_sequence
from briskgate.gateway.prompt.encoder import Encoder
from briskgate.gateway.prompt.model_text import read_text_files
from briskgate.gateway.prompt.pooling_encoder import PoolingEncoder
from briskgate.gateway.prompt.tokenizer import open_tokenizer
from briskgate.heap import trim_heap
from briskgate.pool.pool import Pool
from briskgate.protocol import ModelFacts, Planned, Source
from briskgate.settings import ModelEntry
from briskgate.tasks import cancel_all
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed

log = logging.getLogger(__name__)

IDLE_CHECK_SECONDS = 1


class ModelSlot:
    def __init__(
        self, entry: ModelEntry, pool: Pool, budget: MemoryBudget, metrics: Metrics
    ) -> None:
        self.entry = entry
        self.last_used = time.monotonic()
        self._name = entry.served_name
        self._pool = pool
        self._budget = budget
        self._metrics = metrics
        self._phase: Literal["starting", "open", "closed"] = "starting"
        self._encoder: Encoder | PoolingEncoder | None = None  # set exactly while it is loaded
        self._users = 0  # requests and generations that wait for it or run on it
        self._has_loaded = False
        self.context = entry.max_context  # None until it is known
        self.task = entry.task  # likewise
        self._loading: asyncio.Task[None] | None = None
        self._unloading: asyncio.Task[None] | None = None
        self._idle_watch: asyncio.Task[None] | None = None
        metrics.model_loads.declare((self._name,), ("ok", "failed"))
        metrics.load_seconds.labels(self._name)

    @property
    def loaded(self) -> Encoder | PoolingEncoder:
        """Only while the model is in use, which nothing but a shutdown can interrupt."""
        if not self._encoder:
            raise shutting_down()
        return self._encoder

    @property
    def encoder(self) -> Encoder:
        """Only if its task is to generate."""
        return cast(Encoder, self.loaded)

    @property
    def pooling_encoder(self) -> PoolingEncoder:
        """Only if it is not."""
        return cast(PoolingEncoder, self.loaded)

    @property
    def state(self) -> Literal["loaded", "loading", "unloaded"]:
        return "loaded" if self._encoder else "loading" if self._loading else "unloaded"

    @property
    def memory_bytes(self) -> int:
        return self._budget.share_of(self)

    @property
    def can_unload(self) -> bool:
        return self.entry.lazy and self._encoder is not None and not self._users

    async def start(self) -> None:
        """A lazy model is fetched and checked now, so that no request ever starts a download."""
        if self.entry.lazy:
            await self.check()
            log.info("%s will load on first use", self._name)
            if self.entry.idle_timeout:
                self._idle_watch = asyncio.create_task(self._unload_when_idle())
        else:
            await self._load()
        self._phase = "open"

    async def close(self) -> None:
        self._phase = "closed"
        self._encoder = None
        await cancel_all([self._idle_watch, self._loading])
        if self._unloading:
            await self._unloading
        await self._stop_workers()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        """Loads the model if need be. All who find it unloaded wait for the same load."""
        loading = None if self._encoder else self._begin_load()
        self.hold()
        try:
            if loading:
                with Timed("load"):
                    await asyncio.wait([loading])  # a request that leaves does not cancel it
                if loading.cancelled():
                    raise shutting_down()
                loading.result()
            yield
        finally:
            self.release()

    def hold(self) -> None:
        """Keeps the model from being unloaded until `release`."""
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        self.last_used = time.monotonic()
        if self.can_unload:
            self._budget.note_idle()

    async def unload(self, why: str) -> None:
        self._encoder = None
        # In a task of its own, so that it finishes even if the load that needs the room does not.
        self._unloading = asyncio.create_task(self._stop_workers())
        await asyncio.shield(self._unloading)
        log.info("Unloaded %s %s", self._name, why)

    def _begin_load(self) -> asyncio.Task[None]:
        if self._phase == "starting":
            raise UnavailableError(f"{self._name} is still loading.", code="model_loading")
        if self._phase == "closed":
            raise shutting_down()
        if self._users >= self.entry.max_batch + self.entry.max_queue:
            raise queue_full(self._name)
        if not self._loading:
            # A new context keeps the load out of the trace of the request that happened to ask.
            load = self._load_on_demand()
            self._loading = asyncio.create_task(load, context=contextvars.Context())
        return self._loading

    async def _load_on_demand(self) -> None:
        try:
            if self._unloading:
                await asyncio.shield(self._unloading)
            await self._load()
        except (StartupError, OSError) as error:
            self._metrics.model_loads.labels(self._name, "failed").inc()
            log.error("Cannot load %s: %s", self._name, error)
            raise UnavailableError(
                f"Cannot load {self._name}: {error}", code="load_failed"
            ) from None
        finally:
            self._loading = None

    async def _load(self) -> None:
        started = time.monotonic()
        try:
            planned = await self._plan_and_make_room()
            log.info("%s: %s", self._name, planned.plan.reason)
            with self._budget.reserve(self, planned.plan):
                facts = await self._pool.start(planned.plan)
                encoder = await self._make_encoder(planned.source, facts)
                self._budget.note_loaded(self, planned.plan, facts)
            await asyncio.to_thread(trim_heap)
        except BaseException:
            await self._stop_workers()
            raise
        self._encoder = encoder
        self.context = encoder.facts.context
        self.last_used = time.monotonic()  # whoever asked for it may have left long ago
        self._metrics.model_loads.labels(self._name, "ok").inc()
        self._metrics.load_seconds.labels(self._name).set(time.monotonic() - started)
        log_load(self._name, self._pool.workers, facts)
        if not self._has_loaded:
            suggest_draft(self.entry, facts)
        self._has_loaded = True

    async def _plan_and_make_room(self) -> Planned:
        """Plans again if memory changed hands, since what is free decides the precision."""
        while True:
            revision = self._budget.revision
            planned = await self._pool.make_plan()
            self.task = planned.plan.task
            await self._budget.make_room(self, planned.plan, planned.free_bytes)
            if self._budget.revision == revision:
                return planned

    async def _make_encoder(self, source: Source, facts: ModelFacts) -> Encoder | PoolingEncoder:
        if facts.pooling:
            return await asyncio.to_thread(PoolingEncoder, self._name, source, facts, self.task)
        encoder = await asyncio.to_thread(Encoder, self.entry, source, facts)
        await self._compute_system_prompt(encoder)
        return encoder

    async def _compute_system_prompt(self, encoder: Encoder) -> None:
        if encoder.system_tokens and encoder.facts.batching:
            try:
                await self._pool.warm(warming_sequence(encoder))
            except RequestError as error:
                raise StartupError(f"Cannot compute the system prompt. {error}") from None

    async def check(self) -> Planned:
        """Fetches it, and reads all but its weights."""
        try:
            planned = await self._pool.make_plan()
            self._budget.require(planned.plan)
            self.context = self.context or planned.context
            self.task = planned.plan.task
            source = planned.source
            if self.task == "generate":
                await asyncio.to_thread(read_text_files, source, self.entry.chat_template)
            else:
                self.context = planned.context
                await asyncio.to_thread(open_tokenizer, Path(source.tokenizer_folder))
        finally:
            await self._pool.stop()
        return planned

    async def pull(self) -> None:
        """Loading is what packs the weights and compiles the kernels."""
        await self._load()
        await self.unload("now that its files are made")

    async def _stop_workers(self) -> None:
        await self._pool.stop()
        self._budget.release(self)

    async def _unload_when_idle(self) -> None:
        timeout = self.entry.idle_timeout
        while True:
            await asyncio.sleep(IDLE_CHECK_SECONDS)
            if self.can_unload and time.monotonic() - self.last_used > timeout:
                await self.unload(f"after {timeout:g} s idle")
