"""Moves the work on a large request to a thread, so that other requests' streams keep flowing.

A request is large once its body, with the history that it has read, is over INLINE_BYTES. Any step
whose time grows with those goes through `offload`.
"""

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from briskgate.fairness import FairSemaphore
from briskgate.telemetry.trace import current_trace

INLINE_BYTES = 64 * 1024  # some milliseconds of work, in the costliest shape
MAX_THREADS = 4  # for a tenant. Only tokenizing runs without the GIL, so more would gain little

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_large() -> bool:
    return current_trace().input_bytes > INLINE_BYTES


async def offload(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Calls it at once if the current request is small, and else on a thread."""
    if is_large():
        return await on_thread(function, *args, **kwargs)
    return function(*args, **kwargs)


async def on_thread(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Waits for the tenant's turn. A thread cannot be stopped, so if the caller is cancelled the
    turn lasts until the call returns; else leaving would be a way to take more threads."""
    loop = asyncio.get_running_loop()
    threads = _threads(loop)
    tenant = current_trace().tenant
    call = functools.partial(function, *args, **kwargs)

    def end_turn(finished: asyncio.Future[Result]) -> None:
        threads.release(tenant)
        finished.exception()  # marks it as seen, in case the caller has gone

    await threads.acquire(tenant)
    running = loop.run_in_executor(None, contextvars.copy_context().run, call)
    running.add_done_callback(end_turn)
    return await asyncio.shield(running)


@functools.lru_cache(1)
def _threads(_loop: asyncio.AbstractEventLoop) -> FairSemaphore:
    return FairSemaphore(max(1, min(MAX_THREADS, (os.cpu_count() or 1) // 2)))
