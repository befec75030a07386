"""The response cache: finds an answer that is running or finished, and keeps new ones."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import msgspec

from briskgate.gateway.cache.erasures import Erasures, Owners
from briskgate.gateway.cache.keys import reply_key
from briskgate.gateway.cache.semantic.cache import Asked, SemanticCache
from briskgate.gateway.cache.semantic.question import Match
from briskgate.gateway.cache.stored import StoredValues
from briskgate.gateway.events import Completion
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend, Job
from briskgate.gateway.offload import offload
from briskgate.store.contracts import Cache, StoreError
from briskgate.telemetry.metrics import Metrics

CacheResult = Literal["hit", "semantic", "shared", "miss", "bypass"]


class Source(NamedTuple):
    """Where a request's answer comes from."""

    generation: Generation
    result: CacheResult
    key: str | None  # None if the answer is not cached
    similarity: float | None = None  # of its question to this one, for a semantic hit


class Lookup(NamedTuple):
    """What the cache knows of a request. Erasing any of its owners erases its reply, whoever that
    was made for."""

    job: Job
    backend: Backend
    owners: Owners
    key: str | None  # None if its answer is not cached
    asked: Asked | None = None  # its question, for the semantic cache
    found: Source | None = None


class _Stored(msgspec.Struct, frozen=True):
    """It names its owners, so it is dead once one is erased, wherever and whenever it lands."""

    completion: Completion
    owners: dict[str, int]


class _Recent(NamedTuple):
    generation: Generation
    owners: dict[str, int]  # of all the requests that have followed it


class ResponseCache:
    """An answer stays in `_recent` from its start until it is in the store, so an identical
    request finds it at every moment."""

    def __init__(
        self,
        store: Cache | None,
        semantic: SemanticCache | None,
        erasures: Erasures,
        metrics: Metrics,
    ) -> None:
        """Without a store the cache is off, and nothing is shared."""
        self.stored = StoredValues(store, _Stored, "response cache", metrics) if store else None
        self.semantic = semantic
        self._erasures = erasures
        self._recent: dict[str, _Recent] = {}
        self._writers: dict[asyncio.Task[None], tuple[str, Generation]] = {}
        self._chores: set[asyncio.Task[None]] = set()  # tags to write, and others' erasures
        erasures.on_user = lambda tag: self._in_background(self._follow_erasure(tag))

    async def look_up(self, job: Job, backend: Backend, owners: Owners) -> Lookup:
        """The caller must follow a generation that it is given before it next awaits."""
        if owners and self._chores and self.stored and self.stored.is_backlogged:
            await asyncio.wait(self._chores)  # since a tag, unlike a reply, is never dropped
        if not (key := await offload(reply_key, job, backend) if self.stored else None):
            return Lookup(job, backend, owners, None)
        found = await self._find(key) if job.policy.read else None
        asked = None
        if not found and self.semantic and (job.policy.read or job.policy.write):
            asked, matches = await self.semantic.find(job, backend)
            found = await self._find_reworded(matches, self.semantic, backend) if matches else None
        return Lookup(job, backend, owners, key, asked, self._add_owners(found, owners))

    def join(self, lookup: Lookup) -> Source | None:
        """An identical request's answer, if that has begun since the look-up."""
        found = self._find_recent(lookup.key) if lookup.key and lookup.job.policy.read else None
        return self._add_owners(found, lookup.owners)

    def keep(self, lookup: Lookup, generation: Generation) -> Source:
        """Shares a new generation while it runs, and stores it when it is complete."""
        job, backend, owners, key, asked, _ = lookup
        if key and job.policy.write:
            recent = self._recent[key] = _Recent(generation, dict(owners))
            writer = asyncio.create_task(self._store_when_complete(key, recent, asked, backend))
            self._writers[writer] = (key, generation)
            writer.add_done_callback(self._writers.pop)
        return Source(generation, "miss" if key and job.policy.read else "bypass", key)

    def _add_owners(self, source: Source | None, owners: Owners) -> Source | None:
        if not (source and owners and source.key and self.stored):
            return source
        recent = self._recent.get(source.key)
        if recent and recent.generation is source.generation and not source.generation.outcome:
            recent.owners.update({**owners, **recent.owners})  # the earlier mark stands
        else:
            self._in_background(self.stored.tag(source.key, owners))
        return source

    async def forget(self, keys: list[str]) -> int:
        """Returns how many replies went. This and the next two raise StoreError."""
        if not (self.stored and keys):
            return 0
        await self._withdraw(set(keys).__contains__)
        if self.semantic:
            await self.semantic.stored.drop(keys)
        return await self.stored.drop(keys)

    async def forget_user(self, tag: str) -> int:
        """Call it after the erasure's notice, which keeps new replies of theirs from the store."""
        if self._chores:
            await asyncio.wait(self._chores)
        return await self._drop_tagged(tag)

    async def _follow_erasure(self, tag: str) -> None:
        """The gateway that erased them may have another cache, or have missed a late write."""
        with suppress(StoreError):  # they can no longer be served, and will expire
            await self._drop_tagged(tag)

    async def _drop_tagged(self, tag: str) -> int:
        owned = {
            key
            for key, recent in self._recent.items()
            if tag in recent.owners and self._erasures.is_erased(recent.owners)
        }
        await self._withdraw(owned.__contains__)
        replies = 0
        # A question has its own tags, since it is kept even if its reply's write was dropped.
        for stored in (self.stored, self.semantic.stored if self.semantic else None):
            while stored and (keys := await stored.tagged(tag)):
                replies += await self.forget(keys)
                await stored.untag(tag, keys)
        return replies

    async def withdraw(self, pattern: str) -> None:
        """The part of a purge that each process must do for itself."""
        await self._withdraw(lambda key: fnmatchcase(key, pattern))

    async def purge(self, pattern: str) -> int:
        await self.withdraw(pattern)
        replies = await self.stored.purge(pattern) if self.stored else 0
        if self.semantic:
            await self.semantic.stored.purge(pattern)
        return replies

    async def start(self) -> None:
        if self.stored:
            await self.stored.get("probe")  # connects, so that the first request need not

    async def close(self) -> None:
        """Call it once every generation has ended."""
        await asyncio.gather(*self._writers, *self._chores)
        if self.stored:
            await self.stored.close()
        if self.semantic:
            await self.semantic.close()

    async def _find(self, key: str) -> Source | None:
        if found := self._find_recent(key):
            return found
        stored = await self.stored.get(key) if self.stored else None
        if stored and self._erasures.may_serve(stored.owners):
            return Source(Generation.replay(stored.completion), "hit", key)
        return None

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
        if not (recent := self._recent.get(key)) or not self._erasures.may_serve(recent.owners):
            return None
        generation = recent.generation
        if _is_reusable(generation):
            return Source(generation, "hit", key)
        # A running generation's deadline would come too early for a request that arrived later.
        if not generation.outcome and not generation.due:
            return Source(generation, "shared", key)
        return None

    async def _store_when_complete(
        self, key: str, recent: _Recent, asked: Asked | None, backend: Backend
    ) -> None:
        generation, owners = recent
        try:
            await generation.wait()
            if not (self.stored and _is_reusable(generation)):
                return
            if owners:
                await self._erasures.catch_up()
            if self._recent.get(key) is not recent or self._erasures.is_erased(owners):
                return
            keeping = None
            if self.semantic and asked and not _calls_tools(generation):
                keeping = self.semantic.keep(key, asked, backend, owners)
            await self.stored.put(key, _Stored(await generation.completion(), owners), owners)
            if keeping:
                await keeping
        finally:
            if self._recent.get(key) is recent:
                del self._recent[key]

    def _in_background(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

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
    return any(piece.kind == "call" for delta in generation.deltas for piece in delta.pieces)
