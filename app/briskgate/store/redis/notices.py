"""Lets one replica tell the others that something has happened."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import cast

from briskgate.store.contracts import StoreError
from briskgate.store.redis.connection import Connection

CALL_SECONDS = 2.0
POLL_SECONDS = 1.0
KEEP_SECONDS = 86400
# Notices follow deletions, so they must pass a full Redis. It refuses no script that has written.
POST = f"""
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], {KEEP_SECONDS})
"""


class RedisNotices:
    """A hash holds a random mark for each subject, and a notice replaces the mark. Replicas poll
    it, so one that was cut off still hears what it missed, which Redis's pub/sub would lose."""

    def __init__(self, connection: Connection, key: str) -> None:
        self._connection = connection
        self._key = key
        self._post = connection.client.register_script(POST)
        self._heard: dict[bytes, bytes] = {}
        self._polling: asyncio.Task[None] | None = None

    def listen(self, on_notice: Callable[[str], None]) -> None:
        self._polling = asyncio.create_task(self._poll(on_notice))

    async def post(self, subject: str) -> None:
        """Raises StoreError. This replica may hear it too."""
        mark = secrets.token_bytes(8)
        await self._connection.within(CALL_SECONDS, self._post([self._key], [subject, mark]))
        self._heard[subject.encode()] = mark

    async def close(self) -> None:
        if self._polling:
            self._polling.cancel()
            await asyncio.wait([self._polling])

    async def _poll(self, on_notice: Callable[[str], None]) -> None:
        while True:
            with contextlib.suppress(StoreError):  # the checkup reports an outage
                call = self._connection.client.hgetall(self._key)
                marks = cast(dict[bytes, bytes], await self._connection.within(CALL_SECONDS, call))
                for subject, _ in marks.items() - self._heard.items():
                    on_notice(subject.decode())
                self._heard = marks
            await asyncio.sleep(POLL_SECONDS)
