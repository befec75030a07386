import asyncio
import time


def eventually(condition, seconds=30):
    """Poll until `condition()` is true. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


async def until(read, expected, pause=0.01):
    """Like `eventually`, for a coroutine function that is to return this."""
    async with asyncio.timeout(30):
        while await read() != expected:  # noqa: ASYNC110
            await asyncio.sleep(pause)
