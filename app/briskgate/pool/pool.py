"""The workers of one model, from their start to their stop."""

import asyncio
import logging
from functools import partial
from typing import get_args

from msgspec.structs import replace

from briskgate.errors import StartupError, UnavailableError, shutting_down
from briskgate.pool.dispatch import Dispatcher
from briskgate.pool.in_flight import InFlight, TokenQueue
from briskgate.pool.process import WorkerProcess
from briskgate.pool.routing import Router
from briskgate.pool.shares import is_owed_a_share
from briskgate.pool.supervisor import supervise
from briskgate.protocol import (
    Counters,
    DraftSource,
    Frame,
    Generate,
    Load,
    ModelFacts,
    Plan,
    Planned,
    Token,
)
from briskgate.settings import ModelEntry
from briskgate.tasks import cancel_all
from briskgate.telemetry.gauges import Gauges
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

MAX_SPARE = 64  # for each worker: prefills that may wait for it to be idle


class Pool:
    def __init__(self, entry: ModelEntry, load: Load, metrics: Metrics, gauges: Gauges) -> None:
        self.name = entry.served_name
        self._entry = entry
        self._load = load
        self.workers: list[WorkerProcess] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._dispatcher: Dispatcher | None = None
        self._warming: Generate | None = None
        self._spare: list[str] = []  # the scope of each prefill that waits
        self._packer: WorkerProcess | None = None  # of adapters, while any wait for it
        self._packing = asyncio.Lock()
        self._unpacked = 0
        self._context_blocks = metrics.context_blocks
        self._restarts = metrics.worker_restarts.labels(self.name)
        self._moved = metrics.sequences_moved.labels(self.name)
        self._batch_size = metrics.batch_size.labels(self.name)
        self._preemptions = metrics.preemptions.labels(self.name)
        self._drafts = (metrics.drafts_proposed, metrics.drafts_accepted)
        for family in self._drafts:
            family.declare((self.name,), get_args(DraftSource))
        self._context_blocks.declare((self.name,), ("saved", "restored", "corrupt", "failed"))
        for slot in range(load.workers):
            gauges.add(metrics.worker_memory, partial(self._memory, slot), self.name, str(slot))
        gauges.add(metrics.workers_ready, self._count_ready, self.name)
        gauges.add(metrics.running, partial(self._total, "running"), self.name)
        gauges.add(metrics.waiting, self._waiting, self.name)
        gauges.add(metrics.kv_usage, self._kv_usage, self.name)

    @property
    def is_ready(self) -> bool:
        return self._count_ready() > 0

    @property
    def plan(self) -> Plan | None:
        return self._load.plan

    @property
    def dispatcher(self) -> Dispatcher:
        """Only between `start` and `stop`."""
        if not self._dispatcher:
            raise shutting_down()
        return self._dispatcher

    async def make_plan(self) -> Planned:
        """Only the first call can download anything. Follow it with `start` or `stop`."""
        self.workers = self.workers or [WorkerProcess()]
        planned = await self.workers[0].make_plan(self._load)
        self._load = replace(self._load, source=planned.source)
        return planned

    async def prepare_adapter(self, name: str) -> Planned:
        """In a process apart, so that no stream waits. It need not have started."""
        self._unpacked += 1
        try:
            async with self._packing:
                packer = self._packer or WorkerProcess()
                self._packer = None
                try:
                    planned = await packer.make_plan(replace(self._load, lora=name))
                except BaseException:
                    await packer.stop()
                    raise
                self._packer = packer
                return planned
        finally:
            self._unpacked -= 1
            if not self._unpacked and (idle := self._packer):
                self._packer = None
                await idle.stop()

    async def start(self, plan: Plan) -> ModelFacts:
        """The first worker packs and compiles. The others start from what it left."""
        loaded = await self.workers[0].start(replace(self._load, plan=plan))
        self._load = replace(self._load, plan=loaded.plan)
        self._facts = loaded.facts
        for slot in range(1, self._load.workers):  # in turn, since loading has a peak of memory
            self.workers.append(WorkerProcess())
            await self._start_alike(slot)

        batch = self._load.max_batch if self._facts.batching else 1
        router = Router(self._facts, loaded.plan.step_tokens or self._load.step_tokens, batch)
        capacity = len(self.workers) * batch + self._entry.max_queue
        self._dispatcher = Dispatcher(self.name, self.workers, router, capacity)
        watched = (
            supervise(self, slot, self._entry.step_timeout) for slot in range(len(self.workers))
        )
        self._tasks = list(map(asyncio.create_task, (*watched, self._resume_now_and_then())))
        return self._facts

    async def prefill(self, request: Generate) -> Token | None:
        """Computes a prompt on the worker that its request will go to. None if too many wait."""
        capacity = MAX_SPARE * len(self.workers)
        is_full = len(self._spare) >= capacity
        if is_full and not is_owed_a_share(self._spare, request.scope, 1, capacity):
            return None
        dispatcher = self.dispatcher
        self._spare.append(request.scope)
        waiter = TokenQueue()
        dispatcher.submit(request, waiter)
        try:
            return await waiter.next()
        finally:
            self._spare.remove(request.scope)
            dispatcher.cancel(request.id)

    async def warm(self, request: Generate) -> None:
        """Computes a prompt on every worker now, and on each replacement before anything else."""
        self._warming = request
        for waiter in [self._warm(worker, request) for worker in self.workers]:
            await waiter.next()

    async def stop(self) -> None:
        """Fails the sequences that are left, and ends the workers. It may be called again."""
        await cancel_all(self._tasks)
        unfinished = list(self._dispatcher.paused.values()) if self._dispatcher else []
        unfinished += [each for worker in self.workers for each in worker.abandon()]
        self._tasks = []
        self._dispatcher = None
        for sequence in unfinished:
            sequence.listener.on_failure(shutting_down())
        await asyncio.gather(*(worker.stop() for worker in self.workers))
        self.workers = []
        self._load = replace(self._load, plan=None)

    async def serve(self, slot: int) -> None:
        worker = self.workers[slot]
        if worker.state == "loading":
            await self._start_alike(slot)
            log.info("Worker %s of %s is ready", worker.pid, self.name)
            if self._warming:
                self._warm(worker, self._warming)
            self.dispatcher.is_recovering = True
            self.dispatcher.resume()
        await worker.serve(self._on_frame)

    def on_lost(self, worker: WorkerProcess, *, has_loaded: bool) -> None:
        sequences = []
        for sequence in worker.abandon():
            if sequence.request.scope:
                sequences.append(sequence)
            else:  # the warming, which is that worker's own
                sequence.listener.on_failure(UnavailableError("The worker died."))
        self._restarts.inc()
        self._moved.inc(len(sequences))
        self.dispatcher.is_recovering = has_loaded
        self.dispatcher.retry(sequences)

    async def _start_alike(self, slot: int) -> None:
        worker = self.workers[slot]
        facts = (await worker.start(replace(self._load, slot=slot))).facts
        if (facts.fingerprint, facts.context) != (self._facts.fingerprint, self._facts.context):
            worker.abandon()  # its replies would be cached under the fingerprint of the first
            raise StartupError(f"{self.name} has changed on disk. Restart Briskgate to serve it.")

    async def _resume_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.dispatcher.resume()

    def _warm(self, worker: WorkerProcess, request: Generate) -> TokenQueue:
        worker.submit(request, InFlight(request, waiter := TokenQueue()))
        return waiter

    def _on_frame(self, frame: Frame, before: Counters) -> None:
        if frame.batch_size:
            self._batch_size.observe(frame.batch_size)
        self._preemptions.inc(frame.counters.preemptions - before.preemptions)
        for source, counts in frame.drafts.items():
            for family, count in zip(self._drafts, counts, strict=True):
                family.labels(self.name, source).inc(count)
        for event, blocks in frame.context_blocks.items():
            self._context_blocks.labels(self.name, event).inc(blocks)
        if self.dispatcher.paused:
            self.dispatcher.resume()

    def _count_ready(self) -> int:
        return sum(worker.state == "ready" for worker in self.workers)

    def _memory(self, slot: int) -> int:
        return sum(worker.resident_bytes() for worker in self.workers[slot : slot + 1])

    def _total(self, counter: str) -> int:
        return sum(getattr(worker.counters, counter) for worker in self.workers)

    def _waiting(self) -> int:
        return self._total("waiting") + (len(self._dispatcher.paused) if self._dispatcher else 0)

    def _kv_usage(self) -> float:
        blocks = sum(worker.facts.kv_blocks for worker in self.workers if worker.facts)
        return self._total("kv_blocks_used") / blocks if blocks else 0.0
