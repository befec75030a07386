"""The configured models: their names, and which of them are in memory."""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from typing import TYPE_CHECKING

from briskgate.errors import (
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
)
from briskgate.gateway.models.backend import Backend
from briskgate.gateway.models.local.model import Model, read_text_files
from briskgate.gateway.models.local.sequences import warming_job
from briskgate.gateway.models.local.slot import Served
from briskgate.pool.pool import Pool
from briskgate.protocol import ModelFacts, Plan
from briskgate.settings import MEGABYTE
from briskgate.telemetry.trace import Timed

if TYPE_CHECKING:
    from briskgate.gateway.models.remote.backend import RemoteBackend

log = logging.getLogger(__name__)

ROOM_SECONDS = 30  # how long a load waits for busy models to give up their memory
SWEEP_SECONDS = 1


class Catalog:
    def __init__(
        self, models: list[Served], remotes: "list[RemoteBackend]", budget: float | None
    ) -> None:
        self.models, self._budget = models, budget or math.inf
        self.remotes = remotes
        self._all: list[Served | RemoteBackend] = [*models, *remotes]
        self.by_name = {name: m for m in self._all for name in (m.name, *m.entry.aliases)}
        self._is_open = False
        self._turn = asyncio.Lock()  # one load or unload at a time, so the budget adds up
        self._released = asyncio.Event()
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def is_ready(self) -> bool:
        def can_answer(served: "Served | RemoteBackend") -> bool:
            fallback = self.fallback_of(served)
            return served.is_ready or bool(fallback and fallback.is_ready)

        return self._is_open and all(map(can_answer, self._all))

    def fallback_of(self, served: Served | Backend) -> "Served | RemoteBackend | None":
        return self.by_name.get(served.entry.fallback or "")

    async def start(self) -> None:
        """Lazy models are fetched and checked now, so that no request ever starts a download."""
        await asyncio.gather(*(remote.upstreams.start() for remote in self.remotes))
        for served in sorted(self.models, key=lambda served: served.entry.lazy):
            try:
                if served.entry.lazy:
                    await self._check(served)
                else:
                    await self._load(served)
            except StartupError as error:
                raise StartupError(
                    f"{served.name}: {error}" if self.models[1:] else error
                ) from None
        self._is_open = True
        if any(served.entry.lazy for served in self.models):
            self._sweeper = asyncio.create_task(self._sweep())

    def resolve(self, name: str | None) -> "Served | RemoteBackend":
        if served := self.by_name.get(name or ""):
            return served
        if not name and len(self._all) == 1:
            return self._all[0]
        served_here = f"Served here: {', '.join(self.by_name)}."
        if not name:
            raise InvalidRequestError(f"Name a model. {served_here}", param="model")
        raise NotFoundError(
            f"The model {name[:200]!r} does not exist. {served_here}",
            param="model",
            code="model_not_found",
        )

    async def acquire(self, served: Served) -> Model:
        """Keeps it loaded until `release`. All who find it unloaded wait for the same load."""
        if not served.model:
            if not self._is_open:
                raise UnavailableError(f"{served.name} is still loading.", code="model_loading")
            if served.users >= served.entry.max_batch + served.entry.max_queue:
                raise OverloadedError(f"The queue for {served.name} is full.", code="queue_full")
            if not served.loading:  # in a context of its own, since it is not this request's alone
                load = self._load_on_demand(served)
                served.loading = asyncio.create_task(load, context=contextvars.Context())
        served.users += 1
        try:
            if served.loading:
                with Timed("load"):  # one who leaves cancels nothing
                    await asyncio.wait([loading := served.loading])
                if not loading.cancelled():
                    loading.result()
            if not served.model:
                raise UnavailableError("The server is shutting down.", code="shutting_down")
        except BaseException:
            self.release(served)
            raise
        return served.model

    def release(self, served: Served) -> None:
        served.users -= 1
        served.last_used = time.monotonic()
        self._released.set()

    async def close(self) -> None:
        self._is_open = False
        tasks = [task for task in (self._sweeper, *(m.loading for m in self.models)) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(served.pool.stop() for served in self.models))
        await asyncio.gather(*(remote.close() for remote in self.remotes))

    async def _check(self, served: Served) -> None:
        try:
            self._require_budget(served, await served.pool.make_plan())
            await asyncio.to_thread(read_text_files, served.pool.source)
        finally:
            await served.pool.stop()
        log.info("%s will load on first use", served.name)

    async def _load_on_demand(self, served: Served) -> None:
        try:
            await self._load(served)
        except (StartupError, OSError) as error:
            served.note_failed_load()
            log.error("Cannot load %s: %s", served.name, error)
            raise UnavailableError(
                f"Cannot load {served.name}: {error}", code="load_failed"
            ) from None
        finally:
            served.loading = None

    async def _load(self, served: Served) -> None:
        async with self._turn:
            pool, started = served.pool, time.monotonic()
            try:
                plan = await pool.make_plan()
                while await self._make_room(served, plan):
                    plan = await pool.make_plan()  # a freer GPU may allow a better precision
                log.info("%s: %s", served.name, plan.reason)
                facts = await pool.start(plan)
                model = await asyncio.to_thread(Model, served.entry, pool.source, facts)
                await _warm(model, pool)
                served.model = model
            except BaseException:
                await pool.stop()
                raise
            served.memory_bytes = _memory(plan, facts)
            served.note_loaded(facts, time.monotonic() - started)

    def _require_budget(self, served: Served, plan: Plan) -> int:
        needed = _memory(plan)
        left = self._budget - sum(m.memory_bytes for m in self.models if not m.entry.lazy)
        if needed > left:
            draft = ", with the draft model's," if plan.draft else ""
            others = ", or make other models lazy" if left < self._budget else ""
            raise StartupError(
                f"The weights and KV cache{draft} need {needed / MEGABYTE:.0f} MB, and "
                f"--memory-budget-mb leaves {left / MEGABYTE:.0f}. Raise that, or lower "
                f"--kv-cache-mb{others}."
            )
        return needed

    async def _make_room(self, served: Served, plan: Plan) -> bool:
        """Unload the least recently used until the plan fits, and say whether any were."""
        needed, deadline, unloaded = (
            self._require_budget(served, plan),
            time.monotonic() + ROOM_SECONDS,
            False,
        )
        while needed + sum(m.memory_bytes for m in self.models) > self._budget:
            if idle := [m for m in self.models if m.can_unload]:
                await self._unload(
                    min(idle, key=lambda m: m.last_used), f"to make room for {served.name}"
                )
                unloaded = True
            elif time.monotonic() < deadline:
                self._released.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), deadline - time.monotonic())
            else:
                raise StartupError("The memory budget is taken by models that are busy.")
        return unloaded

    async def _unload(self, served: Served, why: str) -> None:
        served.model = None
        await served.pool.stop()
        served.memory_bytes = 0
        log.info("Unloaded %s %s", served.name, why)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            async with self._turn:
                for served in self.models:
                    timeout = served.entry.idle_timeout
                    if served.can_unload and 0 < timeout < time.monotonic() - served.last_used:
                        await self._unload(served, f"after {timeout:g} s idle")


async def _warm(model: Model, pool: Pool) -> None:
    if model.system_tokens and model.facts.batching:
        try:
            await pool.warm(warming_job(model))
        except RequestError as error:
            raise StartupError(f"Cannot compute the system prompt. {error}") from None


def _memory(plan: Plan, facts: ModelFacts | None = None, workers: int | None = None) -> int:
    """The most that a model's workers can hold: an estimate, until there are `facts`. Only the CPU
    runner's share their weights."""
    workers = workers or len(plan.devices)
    weights = (facts or plan).weight_bytes * (1 if plan.runner == "cpu" else workers)
    own = weights + plan.kv_bytes * workers
    if plan.draft and plan.draft.plan:
        return own + _memory(plan.draft.plan, facts.draft if facts else None, workers)
    return own
