"""An event loop on a second thread, so that a worker never waits for the network."""

import asyncio
import concurrent.futures
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Background:
    """The scheduler and the runner belong to the main thread. Coroutines reach them by errands."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._loop, self._wake = uvloop.new_event_loop(), wake
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._started: set[concurrent.futures.Future[None]] = set()
        threading.Thread(target=self._loop.run_forever, name="background", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return bool(self._started)

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._started.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        future.add_done_callback(self._end)

    def between_steps(self, call: Callable[[], Result]) -> asyncio.Future[Result]:
        """For coroutines: have the main thread make this call, after those asked for earlier."""
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()
        self._errands.put(lambda: future.set_result(call()))
        self._wake()
        return asyncio.wrap_future(future)

    def run_errands(self, patience: float = 0) -> None:
        """For the main thread: those asked for by now, or the first within so many seconds."""
        if patience:
            with contextlib.suppress(queue.Empty):
                self._errands.get(timeout=patience)()
        for _ in range(self._errands.qsize()):
            self._errands.get()()

    def _end(self, future: concurrent.futures.Future[None]) -> None:
        self._started.discard(future)
        if error := future.exception():
            log.error("A background task failed", exc_info=error)
