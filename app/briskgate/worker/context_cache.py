"""KV blocks in Redis, behind the worker's own prefix cache."""

import asyncio
import time
import zlib
from collections import Counter, deque
from functools import partial

from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Sequence
from briskgate.protocol import ContextStore
from briskgate.runners.runner import Runner
from briskgate.store.breaker import Breaker
from briskgate.store.contracts import StoreError
from briskgate.store.redis.cache import RedisCache
from briskgate.store.redis.connection import Connection
from briskgate.worker.background import Background
from briskgate.worker.pace import Pace

MIN_BLOCKS = 2  # fewer are not worth a round trip
CALL_BYTES = 2 * 2**20  # small enough that Redis's other clients do not notice
CALLS_AHEAD = 8  # fetched but not yet copied in, which bounds the pause between two steps
READY_BYTES = 64 * 2**20  # of the KV cache, taken at the start
MAX_PENDING_SAVES = 256
CHECKSUM_BYTES = 4


class ContextCache:
    """Plain methods run on the main thread, and coroutines in the background.

    A restored block enters the pool as if an earlier request had left it there, so the scheduler
    knows nothing of Redis, and computes whatever did not arrive.
    """

    def __init__(
        self,
        store: ContextStore,
        runner: Runner,
        scheduler: Scheduler,
        background: Background,
        pace: Pace,
    ) -> None:
        self._runner, self._scheduler, self._pool = runner, scheduler, scheduler.pool
        self._size = runner.facts.block_tokens
        self._block_bytes = runner.facts.kv_bytes // runner.facts.kv_blocks
        self._per_call = max(1, CALL_BYTES // self._block_bytes)
        self._cache = RedisCache(
            Connection(store.url), store.prefix, "context", store.budget, store.ttl_seconds
        )
        self._breaker = Breaker(partial(self._cache.get, "probe"), "context cache")
        self._background, self._pace = background, pace
        self._fetching, self._saving = asyncio.Lock(), asyncio.Lock()
        self._restores: dict[bytes, list[Sequence]] = {}  # who waits, by the last block's name
        self._saves: set[bytes] = set()  # the same names
        self._events: Counter[str] = Counter()
        self._background.start(self._connect())
        # The first touch of memory can take several times as long as the fetch that fills it.
        blank = memoryview(bytes(self._block_bytes))
        for block in range(min(self._pool.count, READY_BYTES // self._block_bytes)):
            runner.write_block(block, blank)

    def restore(self, sequence: Sequence) -> bool:
        """If true, the sequence will be added to the scheduler once Redis has given what it has."""
        if not (sequence.scope and self._breaker.is_healthy and self._pace.favours_fetching):
            return False
        names = self._names(sequence, sequence.reusable)
        local = self._scheduler.cached_blocks(sequence)
        if len(names) - len(local) < MIN_BLOCKS:
            return False
        if names[-1] not in self._restores:
            self._pool.refresh(local)  # or the blocks that arrive might evict them
            self._restores[names[-1]] = []
            self._background.start(self._restore(sequence, names, len(local)), is_awaited=True)
        self._restores[names[-1]].append(sequence)
        return True

    def abandon(self, sequence: Sequence) -> bool:
        """Says whether it was still waiting for its restore."""
        for waiting in self._restores.values():
            if sequence in waiting:
                waiting.remove(sequence)
                return True
        return False

    def save(self, sequence: Sequence) -> None:
        if not sequence.scope or not self._breaker.is_healthy:
            return
        most = self._cache.budget // (self._block_bytes + CHECKSUM_BYTES)
        names = self._names(sequence, sequence.computed)[:most]
        if len(names) < MIN_BLOCKS or names[-1] in self._saves:
            return
        if len(self._saves) == MAX_PENDING_SAVES:
            self._count("failed", len(names))
            return
        self._saves.add(names[-1])
        self._background.start(self._save(sequence.scope, names))

    def take_events(self) -> dict[str, int]:
        events, self._events = self._events, Counter()
        return dict(events)

    def _names(self, sequence: Sequence, tokens: int) -> list[bytes]:
        return [sequence.prefix_name(i + 1, self._size) for i in range(tokens // self._size)]

    def _count(self, event: str, blocks: int) -> None:
        self._events[event] += blocks

    def _copy_in(self, sequence: Sequence, first: int, blocks: list[memoryview]) -> None:
        for index, contents in enumerate(blocks, first):
            tokens = sequence.tokens[index * self._size : (index + 1) * self._size]
            block = self._pool.adopt(sequence.parent_name(index, self._size), tokens)
            if block is not None:
                self._runner.write_block(block, contents)
                sequence.restored_tokens += self._size
                self._count("restored", 1)

    def _copy_out(self, names: list[bytes]) -> dict[bytes, bytes]:
        kept = {name: block for name in names if (block := self._pool.find(name)) is not None}
        contents = self._runner.read_blocks(list(kept.values())) if kept else []
        return dict(zip(kept, contents, strict=True))

    def _release(self, last_name: bytes) -> None:
        for sequence in self._restores.pop(last_name):
            self._scheduler.add(sequence)

    def _report(self, event: str, blocks: int) -> None:
        """From the background."""
        self._background.between_steps(partial(self._count, event, blocks))

    async def _connect(self) -> None:
        try:
            with self._breaker.guard():
                await self._cache.get("probe")
        except StoreError:
            pass  # the breaker has said so

    async def _restore(self, sequence: Sequence, names: list[bytes], first: int) -> None:
        copies: deque[asyncio.Future[None]] = deque()
        seconds = 0.0
        try:
            for start in range(first, len(names), self._per_call):
                wanted = names[start : start + self._per_call]
                async with self._fetching:  # restores take turns, so each timing is Redis's own
                    began = time.perf_counter()
                    blocks = await self._fetch(sequence.scope, wanted)
                    seconds += time.perf_counter() - began
                if blocks:
                    copy = partial(self._copy_in, sequence, start, blocks)
                    copies.append(self._background.between_steps(copy))
                    self._pace.note_fetch((start + len(blocks) - first) * self._size, seconds)
                is_wanted = self._restores[names[-1]] and self._pace.favours_fetching
                if len(blocks) < len(wanted) or not is_wanted:
                    break
                if len(copies) == CALLS_AHEAD:
                    await copies.popleft()
        finally:
            self._background.between_steps(partial(self._release, names[-1]))

    async def _fetch(self, scope: str, names: list[bytes]) -> list[memoryview]:
        """Up to the first that is missing or damaged."""
        keys, blocks = [_key(scope, name) for name in names], list[memoryview]()
        try:
            with self._breaker.guard():
                for key, value in zip(keys, await self._cache.get_many(keys), strict=True):
                    if value is None:
                        break
                    contents = memoryview(value)[:-CHECKSUM_BYTES]
                    checksum = value[-CHECKSUM_BYTES:]
                    if len(contents) != self._block_bytes or checksum != _checksum(key, contents):
                        self._report("corrupt", 1)
                        await self._cache.drop([key])  # so that the next save replaces it
                        break
                    blocks.append(contents)
        except StoreError:
            self._report("failed", len(names))
        return blocks

    async def _save(self, scope: str, names: list[bytes]) -> None:
        """Asks Redis what it lacks, which also repairs what has expired or been evicted."""
        keys = [_key(scope, name) for name in names]
        try:
            async with self._saving:
                with self._breaker.guard():
                    if missing := [names[index] for index in await self._cache.touch(keys)]:
                        await self._send(scope, missing)
                        await self._cache.touch(keys)  # a block is no use without those before it
        except StoreError:
            self._report("failed", len(names))
        finally:
            self._background.between_steps(partial(self._saves.discard, names[-1]))

    async def _send(self, scope: str, names: list[bytes]) -> None:
        per_step = self._per_call * CALLS_AHEAD
        for start in range(0, len(names), per_step):
            copy = partial(self._copy_out, names[start : start + per_step])
            blocks = list((await self._background.between_steps(copy)).items())
            for at in range(0, len(blocks), self._per_call):
                keyed = {_key(scope, name): kv for name, kv in blocks[at : at + self._per_call]}
                await self._cache.put_many({k: kv + _checksum(k, kv) for k, kv in keyed.items()})
            self._report("saved", len(blocks))


def _key(scope: str, name: bytes) -> str:
    return f"{scope}:{name.hex()}"


def _checksum(key: str, contents: bytes | memoryview) -> bytes:
    """Covers the key too, so that a whole block under the wrong one is caught."""
    return zlib.crc32(contents, zlib.crc32(key.encode())).to_bytes(CHECKSUM_BYTES)
