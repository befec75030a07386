"""The response cache: finds an answer that is running or finished, or else starts one."""

import asyncio
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from briskgate.gateway.cache.keys import reply_key, user_tag
from briskgate.gateway.cache.semantic.cache import Asked, SemanticCache
from briskgate.gateway.cache.semantic.question import Match
from briskgate.gateway.cache.stored import StoredValues
from briskgate.gateway.events import Completion
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend, Job
from briskgate.gateway.offload import offload
from briskgate.store.contracts import Cache
from briskgate.telemetry.metrics import Metrics

CacheResult = Literal["hit", "semantic", "shared", "miss", "bypass"]


class Source(NamedTuple):
    """Where a request's answer comes from."""

    generation: Generation
    result: CacheResult
    key: str | None  # None if the answer is not cached
    similarity: float | None = None  # of its question to this one, for a semantic hit


class ResponseCache:
    """An answer stays in `_recent` from its start until it is in the store, so an identical
    request finds it at every moment."""

    def __init__(
        self, store: Cache | None, semantic: SemanticCache | None, metrics: Metrics
    ) -> None:
        """Without a store the cache is off, and nothing is shared."""
        self.stored = StoredValues(store, Completion, "response cache", metrics) if store else None
        self.semantic = semantic
        self._recent: dict[str, Generation] = {}
        self._writers: dict[asyncio.Task[None], tuple[str, Generation]] = {}
        self._tagging: set[asyncio.Task[None]] = set()

    async def share_or_start(self, job: Job, backend: Backend) -> Source:
        """The caller must follow the generation before it next awaits."""
        key = await offload(reply_key, job, backend) if self.stored else None
        key_to_read = key if job.policy.read else None
        if key_to_read and (found := await self._find(key_to_read)):
            return found
        asked = None
        if key and self.semantic and (job.policy.read or job.policy.write):
            asked, matches = await self.semantic.find(job, backend)
            if matches and (found := await self._find_reworded(matches, self.semantic, backend)):
                return found

        encoded = await backend.encode(job)
        if key_to_read and (found := self._find_recent(key_to_read)):  # it began in the meantime
            return found
        generation = backend.submit(job, encoded)
        if key and job.policy.write:
            self._recent[key] = generation
            writer = asyncio.create_task(self._store_when_complete(key, generation, asked, backend))
            self._writers[writer] = (key, generation)
            writer.add_done_callback(self._writers.pop)
        return Source(generation, "miss" if key_to_read else "bypass", key)

    def note_users(self, tenant: str, users: Sequence[str], key: str) -> None:
        """So that erasing any of them erases this reply, whoever it was made for."""
        for user in users:
            if self.stored:
                task = asyncio.create_task(self.stored.tag(user_tag(tenant, user), key))
                self._tagging.add(task)
                task.add_done_callback(self._tagging.discard)

    async def forget(self, keys: list[str]) -> int:
        """Returns how many replies went. This and the next two raise StoreError."""
        if not (self.stored and keys):
            return 0
        await self._withdraw(set(keys).__contains__)
        if self.semantic:
            await self.semantic.stored.drop(keys)
        return await self.stored.drop(keys)

    async def forget_user(self, tenant: str, user: str) -> int:
        if self._tagging:
            await asyncio.wait(self._tagging)
        tag = user_tag(tenant, user)
        replies = 0
        while self.stored and (keys := await self.stored.tagged(tag)):
            replies += await self.forget(keys)
            await self.stored.untag(tag, keys)
        return replies

    async def purge(self, pattern: str) -> int:
        await self._withdraw(lambda key: fnmatchcase(key, pattern))
        replies = await self.stored.purge(pattern) if self.stored else 0
        if self.semantic:
            await self.semantic.stored.purge(pattern)
        return replies

    async def start(self) -> None:
        if self.stored:
            await self.stored.get("probe")  # connects, so that the first request need not

    async def close(self) -> None:
        """Call it once every generation has ended."""
        await asyncio.gather(*self._writers, *self._tagging)
        if self.stored:
            await self.stored.close()
        if self.semantic:
            await self.semantic.close()

    async def _find(self, key: str) -> Source | None:
        if found := self._find_recent(key):
            return found
        completion = await self.stored.get(key) if self.stored else None
        return Source(Generation.replay(completion), "hit", key) if completion else None

    async def _find_reworded(
        self, matches: list[Match], semantic: SemanticCache, backend: Backend
    ) -> Source | None:
        """Only a finished reply will do, since one that is running may yet call a tool."""
        for match in matches:
            found = await self._find(match.key)
            if found and found.result == "hit" and not _calls_tools(found.generation):
                semantic.count(backend, "hit")
                return Source(found.generation, "semantic", match.key, match.similarity)
        semantic.count(backend, "distant")
        return None

    def _find_recent(self, key: str) -> Source | None:
        if not (generation := self._recent.get(key)):
            return None
        if _is_reusable(generation):
            return Source(generation, "hit", key)
        # A running generation's deadline would come too early for a request that arrived later.
        if not generation.outcome and not generation.due:
            return Source(generation, "shared", key)
        return None

    async def _store_when_complete(
        self, key: str, generation: Generation, asked: Asked | None, backend: Backend
    ) -> None:
        try:
            await generation.wait()
            if not (
                self.stored and self._recent.get(key) is generation and _is_reusable(generation)
            ):
                return
            keeping = None
            if self.semantic and asked and not _calls_tools(generation):
                keeping = self.semantic.keep(key, asked, backend)
            await self.stored.put(key, await generation.whole_completion())
            if keeping:
                await keeping
        finally:
            if self._recent.get(key) is generation:
                del self._recent[key]

    async def _withdraw(self, matches: Callable[[str], bool]) -> None:
        """After this, no request that began earlier writes a matching key to the store."""
        for key in list(filter(matches, self._recent)):
            del self._recent[key]
        writing = [
            writer
            for writer, (key, generation) in self._writers.items()
            if generation.outcome and matches(key)
        ]
        if writing:
            await asyncio.wait(writing)


def _is_reusable(generation: Generation) -> bool:
    """Where a deadline cuts a reply depends on the load at the time, and not on the request."""
    is_cut = generation.is_hurried or {"deadline", "interrupted"} & set(generation.stop_reasons)
    return generation.outcome == "completed" and not is_cut


def _calls_tools(generation: Generation) -> bool:
    return any(delta.calls for delta in generation.deltas)
