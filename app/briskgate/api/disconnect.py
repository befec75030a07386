"""Notices that a client has left, whatever its request is waiting for.

Starlette's StreamingResponse notices only when it next writes, which a request that is queued or
not streamed does not do for a long time.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.types import Receive

from briskgate.telemetry.trace import current_trace

Result = TypeVar("Result")


async def unless_abandoned(work: Awaitable[Result], receive: Receive) -> Result | None:
    """Cancels the work, and returns None, if the client leaves first. Its body must have been read.

    The work stays in the caller's task. A timeout with no time set is how asyncio cancels a block.
    """
    try:
        async with asyncio.timeout(None) as block:
            watcher = asyncio.create_task(_cancel_on_disconnect(block, receive))
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not block.expired():
            raise
    current_trace().is_cancelled = True
    return None


async def _cancel_on_disconnect(block: asyncio.Timeout, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    block.reschedule(0)
