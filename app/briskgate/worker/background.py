"""An event loop on a second thread, so that a worker never waits for Redis or a compiler."""

import asyncio
import concurrent.futures
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any, TypeVar

import uvloop

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 0.002  # most answers come within this, which spares their request a step's wait
DRAIN_SECONDS = 1.0
Result = TypeVar("Result")


class Background:
    """The scheduler and the runner belong to the main thread. Coroutines queue calls to them."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._started: set[concurrent.futures.Future[None]] = set()
        self._patience = 0.0

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = uvloop.new_event_loop()
        threading.Thread(target=loop.run_forever, name="background", daemon=True).start()
        return loop

    def start(self, coroutine: Coroutine[Any, Any, None], *, is_awaited: bool = False) -> None:
        """`is_awaited` says that a request is held up by it."""
        self._patience = PATIENCE_SECONDS if is_awaited else self._patience
        self._started.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        future.add_done_callback(self._end)

    def between_steps(self, call: Callable[[], Result]) -> asyncio.Future[Result]:
        """For coroutines: have the main thread make this call, after those asked for earlier."""
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()
        self._calls.put(lambda: future.set_result(call()))
        self._wake()
        return asyncio.wrap_future(future)

    def run_calls(self) -> None:
        """For the main thread: makes the calls that have been queued by now."""
        patience, self._patience = self._patience, 0
        if patience:
            with contextlib.suppress(queue.Empty):
                self._calls.get(timeout=patience)()
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def drain(self) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._started and time.monotonic() < deadline:
            self._patience = PATIENCE_SECONDS
            self.run_calls()

    def _end(self, future: concurrent.futures.Future[None]) -> None:
        self._started.discard(future)
        if error := future.exception():
            log.error("A background task failed", exc_info=error)
