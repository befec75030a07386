"""Opens the stores that the settings name."""

import asyncio
import logging
from typing import TYPE_CHECKING

from briskgate.hashing import digest
from briskgate.protocol import ContextStore
from briskgate.settings import Settings
from briskgate.settings.schema import MEGABYTE
from briskgate.store.block_files import FOLDER_NAME, BlockFiles
from briskgate.store.contracts import Archive, BlockStore, Cache, Labeler, StoreError
from briskgate.store.sqlite.archive import SqliteArchive
from briskgate.store.sqlite.cache import QUESTIONS_FILE_NAME, SqliteCache
from briskgate.tasks import cancel_all

if TYPE_CHECKING:
    from briskgate.store.redis.buckets import RedisBuckets
    from briskgate.store.redis.checkup import Checkup
    from briskgate.store.spool import Spool

log = logging.getLogger(__name__)


class Stores:
    """Redis's client is imported only when a Redis is named, since that slows the start."""

    archive: Archive

    def __init__(
        self, settings: Settings, labeler: Labeler, *, keeps_questions: bool = False
    ) -> None:
        self.responses: Cache | None = None
        self.questions: Cache | None = None  # of the semantic cache
        self.for_workers: ContextStore | None = None
        self.buckets: RedisBuckets | None = None
        self.spool: Spool | None = None  # for usage, while its Redis is out of reach
        self.checkups: dict[str, Checkup] = {}  # by what each Redis is for
        self._response_bytes = int(settings.response_cache_mb * MEGABYTE)
        self._question_bytes = int(settings.semantic_cache_mb * MEGABYTE) * keeps_questions
        self._context_bytes = int(settings.context_cache_mb * MEGABYTE)

        # Even with a Redis, or no budget, the folder may hold KV from an earlier start.
        self._block_folder = settings.data_dir / FOLDER_NAME
        self._block_files = BlockFiles(self._block_folder, 0, settings.context_cache_ttl)
        self._context_stores: list[BlockStore] = [self._block_files]  # only workers write to them
        self._sweeping: asyncio.Task[None] | None = None
        self._has_quota = bool(settings.history_quota_mb)
        if settings.redis_url:
            self._open_redis_archive(settings.redis_url.get_secret_value(), settings, labeler)
        else:
            self.archive = SqliteArchive(settings.data_dir, settings.conversation_ttl, labeler)
        self.notices = self.archive.notices
        if url := settings.cache_redis_url or settings.redis_url:
            self._open_redis_caches(url.get_secret_value(), settings)
        else:
            self._open_local_caches(settings)

    async def start(self) -> None:
        for checkup in self.checkups.values():
            await checkup.start()
        if self._has_quota:
            await self.archive.count_bytes()
        await self.archive.start()
        self._sweeping = asyncio.create_task(self._block_files.sweep_forever())

    async def purge_context(self, pattern: str) -> int:
        """Returns how many blocks went. Raises StoreError."""
        return sum([await each.purge(pattern) for each in self._context_stores])

    async def close(self) -> None:
        await cancel_all([self._sweeping])
        stores = (self.archive, self.responses, self.questions, self.buckets, *self._context_stores)
        for each in (*self.checkups.values(), *stores):
            if each:
                await each.close()

    def _open_local_caches(self, settings: Settings) -> None:
        if budget := self._context_bytes:
            ttl = settings.context_cache_ttl
            self.for_workers = ContextStore(
                kind="disk", location=str(self._block_folder), budget=budget, ttl_seconds=ttl
            )
        if self._response_bytes:
            self._open_sqlite_cache(settings)

    def _open_sqlite_cache(self, settings: Settings) -> None:
        folder = settings.data_dir
        ttl = settings.response_cache_ttl
        try:
            self.responses = SqliteCache(folder, self._response_bytes, ttl)
            if self._question_bytes:
                self.questions = SqliteCache(folder, self._question_bytes, ttl, QUESTIONS_FILE_NAME)
        except StoreError as error:
            log.warning("Going on without the response cache in %s. %s", folder, error)

    def _open_redis_archive(self, url: str, settings: Settings, labeler: Labeler) -> None:
        from briskgate.store.redis.archive import RedisArchive
        from briskgate.store.redis.checkup import Checkup
        from briskgate.store.redis.connection import Connection
        from briskgate.store.spool import Spool

        connection = Connection(url)
        ttl = settings.conversation_ttl
        self.archive = RedisArchive(connection, settings.redis_prefix, ttl, labeler)
        all_caches = self._response_bytes + self._question_bytes + self._context_bytes
        cache_bytes = 0 if settings.cache_redis_url else all_caches
        self.checkups["history"] = Checkup(connection, ttl, cache_bytes)
        place = digest(url.rpartition("@")[2], settings.redis_prefix)[:12]  # less any password
        self.spool = Spool(settings.data_dir / f"unsent-usage-v1-{place}")

    def _open_redis_caches(self, url: str, settings: Settings) -> None:
        from briskgate.store.redis.buckets import RedisBuckets
        from briskgate.store.redis.cache import RedisCache
        from briskgate.store.redis.checkup import Checkup
        from briskgate.store.redis.connection import Connection
        from briskgate.store.redis.notices import RedisNotices

        connection = Connection(url, "--cache-redis-url")
        prefix = settings.redis_prefix
        self.buckets = RedisBuckets(connection, prefix)
        if settings.cache_redis_url:
            self.checkups["cache"] = Checkup(connection, None, 0)
        if not settings.redis_url:  # replicas may then share nothing else
            self.notices = RedisNotices(connection, prefix)
        if budget := self._response_bytes:
            ttl = settings.response_cache_ttl
            self.responses = RedisCache(connection, prefix, "responses", budget, ttl)
        if budget := self._question_bytes:
            ttl = settings.response_cache_ttl
            self.questions = RedisCache(connection, prefix, "questions", budget, ttl)
        if budget := self._context_bytes:
            ttl = settings.context_cache_ttl
            self._context_stores.append(RedisCache(connection, prefix, "context", budget, ttl))
            self.for_workers = ContextStore(
                kind="redis", location=url, prefix=prefix, budget=budget, ttl_seconds=ttl
            )
