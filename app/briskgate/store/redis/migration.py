"""Brings the history that 0.1.0 and 0.2.0 left in Redis up to date, once, while the server answers.

0.1.0 wrote no labels and no sizes. 0.2.0 restored documents without their sizes, and kept its
tenants' accounts only while a quota was set. Every step here may be made again, or by several
replicas at once, since it only derives those from a document as it is.
"""

import asyncio
import logging
import secrets

from redis.exceptions import ResponseError

from briskgate.store.contracts import StoreDownError, StoreError
from briskgate.store.redis.client import Shard
from briskgate.store.redis.connection import Connection
from briskgate.store.redis.labels import RedisLabels
from briskgate.store.redis.sizes import SIZE, RedisSizes

log = logging.getLogger(__name__)

CALL_SECONDS = 2.0
RETRY_SECONDS = 2
PAGE = 200
# 0.2.0 writes 1 at each start, once all have labels. So if it has run again, this runs again too.
VERSION = 2
MEASURE = f"""
local size = 0
for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
  if field ~= '{SIZE}' then size = size + #field + redis.call('HSTRLEN', KEYS[1], field) end
end
if size > 0 and size ~= tonumber(redis.call('HGET', KEYS[1], '{SIZE}')) then
  redis.call('HSET', KEYS[1], '{SIZE}', size)
end
"""


class Migration:
    def __init__(
        self, connection: Connection, prefix: str, labels: RedisLabels, sizes: RedisSizes
    ) -> None:
        self._within = connection.within
        self._settled_layout = connection.settled_layout
        self._redis = connection.client
        self._prefix = prefix
        self._version = f"{prefix}history-index:v1:migrated"
        self._cursors = f"{prefix}history-index:v1:migrating"
        self._labels = labels
        self._sizes = sizes
        self._measure = self._redis.register_script(MEASURE)
        self._is_finished = asyncio.Event()

    async def run(self) -> None:
        has_warned = False
        while not self._is_finished.is_set():
            try:
                if await self._stored_version() < VERSION:
                    await self._migrate()
                self._is_finished.set()
            except StoreError as error:
                if not (has_warned or isinstance(error, StoreDownError)):  # the checkup says that
                    log.warning("Cannot index the older conversations yet. %s", error)
                    has_warned = True
                await asyncio.sleep(RETRY_SECONDS)

    async def labelled(self) -> None:
        if not (self._is_finished.is_set() or await self._stored_version()):
            await self._is_finished.wait()

    async def _stored_version(self) -> int:
        return int(await self._within(CALL_SECONDS, self._redis.get(self._version)) or 0)

    async def _migrate(self) -> None:
        layout = await self._settled_layout()
        for shard in await self._within(CALL_SECONDS, self._redis.shards()):
            # A scan that was begun under another layout starts again.
            process = layout + await self._within(CALL_SECONDS, self._process_of(shard))
            while not await self._within(None, self._migrate_page(shard, process)):
                pass
        await self._settled_layout(layout)
        await self._within(CALL_SECONDS, self._redis.set(self._version, VERSION))
        await self._within(CALL_SECONDS, self._redis.delete(self._cursors))

    async def _process_of(self, shard: Shard) -> str:
        """A cursor holds only in the process of Redis that gave it, since each hashes keys anew."""
        try:
            return str((await self._redis.info_of(shard, "server"))["run_id"])
        except (ResponseError, KeyError):
            return secrets.token_hex()

    async def _migrate_page(self, shard: Shard, process: str) -> bool:
        """Returns whether the shard is done. Replicas share the cursor, which moves past a page
        only once that is done."""
        saved = await self._redis.hget(self._cursors, process)
        if saved == b"0" or await self._stored_version() >= VERSION:
            return True
        pattern = f"{self._prefix}history*"
        cursor, found = await self._redis.scan_shard(shard, int(saved or 0), pattern, PAGE)
        names = [key.decode().removeprefix(self._prefix) for key in found]
        await self._migrate_documents(
            [name.removeprefix("history:") for name in names if name.startswith("history:")]
        )
        for name in names:
            if name.startswith("history-bytes:{") and name.endswith("}:expiry"):
                await self._migrate_account(name[len("history-bytes:{") : -len("}:expiry")])
        await self._redis.hset(self._cursors, process, cursor)
        return cursor == 0

    async def _migrate_documents(self, keys: list[str]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            await self._measure([f"{self._prefix}history:{key}"], [], pipeline)
        await pipeline.execute()
        await self._labels.correct(keys)
        await self._sizes.correct(keys)

    async def _migrate_account(self, tenant: str) -> None:
        """It may list documents that were deleted while no quota was set."""
        cursor = 0
        while cursor := await self._sizes.correct_page(tenant, cursor):
            pass
