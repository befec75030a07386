"""Keeps one worker's place filled."""

import asyncio
import logging
import time
from typing import Protocol

from briskgate.errors import StartupError
from briskgate.pool.process import WorkerProcess

log = logging.getLogger(__name__)

RESTART_PAUSES = (0, 0.5, 1, 2, 5, 10, 30)  # seconds, by how many workers in a row died young
YOUNG_SECONDS = 10  # unless it has finished a reply by then
FROZEN_SECONDS = 5  # without an answer, and without using the processor


class Owner(Protocol):
    name: str
    workers: list[WorkerProcess]

    async def serve(self, slot: int) -> None:
        """Load its worker if need be, and pass its tokens on until it is gone."""

    def on_lost(self, worker: WorkerProcess, *, has_loaded: bool) -> None: ...


async def supervise(owner: Owner, slot: int, step_timeout: float) -> None:
    early_deaths = 0
    while True:
        worker = owner.workers[slot]
        started = time.monotonic()
        watchdog = asyncio.create_task(_watch(worker, owner.name, step_timeout))
        try:
            await owner.serve(slot)
        except (StartupError, OSError) as error:
            log.error("%s", error)
        except Exception:
            log.exception("Worker %s of %s cannot be followed", worker.pid, owner.name)
        finally:
            watchdog.cancel()
        owner.on_lost(worker, has_loaded=worker.state == "ready")
        ending = await worker.stop()
        if worker.reply_tokens or time.monotonic() - started > YOUNG_SECONDS:
            early_deaths = 0
        pause = RESTART_PAUSES[min(early_deaths, len(RESTART_PAUSES) - 1)]
        log.warning(
            "Worker %s of %s %s and will be replaced in %g s", worker.pid, owner.name, ending, pause
        )
        await asyncio.sleep(pause)
        early_deaths += 1
        owner.workers[slot] = WorkerProcess()


async def _watch(worker: WorkerProcess, name: str, step_timeout: float) -> None:
    """Counts its own ticks and not the clock, so that a suspended gateway blames nobody."""
    frames = -1
    cpu_seconds = 0.0
    silent = 0
    frozen = 0
    while True:
        await asyncio.sleep(1)
        if not worker.pid:
            continue
        used = worker.cpu_seconds()
        silent = silent + 1 if worker.frames == frames else 0
        frozen = frozen + 1 if silent and used == cpu_seconds else 0
        frames = worker.frames
        cpu_seconds = used
        is_ready = worker.state == "ready"  # a load may take long, and wait for the disk
        if frozen >= step_timeout or (
            is_ready and (frozen >= FROZEN_SECONDS or silent >= step_timeout)
        ):
            log.error("Worker %s of %s has not answered for %d s", worker.pid, name, silent)
            worker.kill()
            return
        if is_ready:
            worker.ping()
