"""The workers of one model: started, watched, replaced, and kept from overload."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from briskgate.errors import (
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    UnavailableError,
)
from briskgate.pool.process import Listener, Waiter, WorkerProcess
from briskgate.pool.routing import Router
from briskgate.protocol import Generate, Load, ModelFacts, Plan, Token
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

RESTART_PAUSES = (0, 0.5, 1, 2, 5, 10, 30)  # seconds, by how many workers in a row died young
YOUNG_SECONDS = 10
MAX_SPARE = 64  # prefills that may wait for a worker to be idle


class Pool:
    def __init__(self, name: str, load: Load, max_queue: int, metrics: Metrics) -> None:
        self.name, self._load, self._max_queue = name, load, max_queue
        self.workers: list[WorkerProcess] = []
        self._supervisors: list[asyncio.Task[None]] = []
        self._warming: Generate | None = None
        self._context_blocks = metrics.context_blocks
        self._restarts = metrics.worker_restarts.labels(self.name)
        metrics.running.labels(self.name).set_function(partial(self._total, "running"))
        metrics.waiting.labels(self.name).set_function(partial(self._total, "waiting"))
        metrics.kv_usage.labels(self.name).set_function(self._kv_usage)

    @property
    def ready_workers(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers if worker.state == "ready"]

    @property
    def plan(self) -> Plan | None:
        return self._load.plan

    async def make_plan(self) -> Plan:
        """Only the first call can download anything. Follow it with `start` or `stop`."""
        self.workers = self.workers or [WorkerProcess()]
        planned = await self.workers[0].make_plan(self._load)
        self._load = replace(self._load, source=planned.source)
        self.source = planned.source
        return planned.plan

    async def start(self, plan: Plan) -> ModelFacts:
        """The first worker packs and compiles. The others start from what it left."""
        loaded = await self.workers[0].start(replace(self._load, plan=plan))
        self._load, self._facts = replace(self._load, plan=loaded.plan), loaded.facts
        self._router = Router(loaded.facts.block_tokens, loaded.facts.kv_blocks)
        for slot in range(1, self._load.workers):  # in turn, since loading has a peak of memory
            self.workers.append(WorkerProcess())
            await self._start_alike(slot)
        self._supervisors = [
            asyncio.create_task(self._supervise(slot)) for slot in range(len(self.workers))
        ]
        return self._facts

    def check_room(self, sequences: int) -> None:
        """Raise unless so many can be submitted now."""
        workers = self._require_workers()
        batch = self._load.max_batch if self._facts.batching else 1
        if sequences > (most := len(self.workers) * batch + self._max_queue):
            raise InvalidRequestError(
                f"This call asks for {sequences} choices, and the server takes {most}.", param="n"
            )
        taken = sum(worker.load for worker in workers)
        if taken + sequences > len(workers) * batch + self._max_queue:
            raise OverloadedError(f"The queue for {self.name} is full.", code="queue_full")

    def submit(self, request: Generate, listener: Listener) -> Callable[[], None]:
        """Returns what cancels it."""
        worker = self._route(request)
        worker.submit(request, listener)
        return partial(worker.cancel, request.id)

    async def prefill(self, request: Generate) -> Token | None:
        """On the worker that the real request will go to. None if too many are waiting there."""
        worker = self._route(request)
        return await worker.compute(request) if worker.spare < MAX_SPARE else None

    async def warm(self, request: Generate) -> None:
        """On every worker now, and on each replacement before anything else."""
        self._warming = request
        await asyncio.gather(*(worker.compute(request) for worker in self.ready_workers))

    async def stop(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        for worker in self.workers:
            worker.fail_all(UnavailableError("The server is shutting down.", code="shutting_down"))
        await asyncio.gather(*(worker.stop() for worker in self.workers))
        self.workers, self._supervisors, self._load = [], [], replace(self._load, plan=None)

    def _require_workers(self) -> list[WorkerProcess]:
        if not (workers := self.ready_workers):
            raise UnavailableError(f"No worker for {self.name} is ready.", code="no_worker")
        return workers

    def _route(self, request: Generate) -> WorkerProcess:
        workers = self._require_workers()
        return self._router.choose(workers, request) if self.workers[1:] else workers[0]

    async def _start_alike(self, slot: int) -> None:
        facts = (await self.workers[slot].start(replace(self._load, slot=slot))).facts
        if (facts.fingerprint, facts.context) != (self._facts.fingerprint, self._facts.context):
            # Its replies would be cached under the fingerprint of the first.
            raise StartupError(f"{self.name} has changed on disk. Restart Briskgate to serve it.")

    async def _supervise(self, slot: int) -> None:
        early_deaths = 0
        while True:
            worker, started = self.workers[slot], time.monotonic()
            try:
                if worker.state == "loading":
                    await self._start_alike(slot)
                    log.info("Worker %s of %s is ready", worker.pid, self.name)
                    if self._warming:
                        worker.submit(self._warming, Waiter())
                await worker.serve(self._count_blocks)
            except (StartupError, OSError) as error:
                log.error("%s", error)
            except Exception:
                log.exception("Worker %s of %s cannot be followed", worker.pid, self.name)
            worker.fail_all(GenerationError("The worker died mid-reply.", code="worker_died"))
            ending = await worker.stop()
            log.warning("Worker %s of %s %s and will be replaced", worker.pid, self.name, ending)
            self._restarts.inc()
            if time.monotonic() - started > YOUNG_SECONDS:
                early_deaths = 0
            await asyncio.sleep(RESTART_PAUSES[min(early_deaths, len(RESTART_PAUSES) - 1)])
            early_deaths += 1
            self.workers[slot] = WorkerProcess()

    def _count_blocks(self, event: str, blocks: int) -> None:
        self._context_blocks.labels(self.name, event).inc(blocks)

    def _total(self, counter: str) -> int:
        return sum(getattr(worker.counters, counter) for worker in self.workers)

    def _kv_usage(self) -> float:
        blocks = sum(worker.facts.kv_blocks for worker in self.workers if worker.facts)
        return self._total("kv_blocks_used") / blocks if blocks else 0.0
