import asyncio
import time


def eventually(condition, seconds=30):
    """Poll until `condition()` is true. The limit only turns a hang into a failure."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never came true"
        time.sleep(0.01 if waited < 0.5 else 0.05)  # a poll of a server costs both sides
    return result


async def until(read, expected, pause=0.01):
    """Like `eventually`, for a coroutine function that is to return this."""
    async with asyncio.timeout(30):
        while await read() != expected:  # noqa: ASYNC110
            await asyncio.sleep(pause)
