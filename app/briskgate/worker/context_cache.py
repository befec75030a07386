"""KV blocks and snapshots of states, in Redis or on disk, behind the worker's own prefix cache."""

import asyncio
import contextlib
import time
import zlib
from collections import Counter, deque
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from briskgate.engine.blocks import Contents
from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Sequence
from briskgate.engine.states import latest_snapshot
from briskgate.protocol import ContextStore
from briskgate.runners.runner import Runner
from briskgate.store.block_files import BlockFiles
from briskgate.store.breaker import Breaker
from briskgate.store.contracts import BlockStore, StoreError
from briskgate.worker.background import Background
from briskgate.worker.pace import Pace

MIN_BLOCKS = 2  # fewer are not worth a round trip
CALL_BYTES = 2 * 2**20  # small enough that Redis's other clients do not notice
CALLS_AHEAD = 8  # fetched but not yet copied in, which bounds the pause between two steps
READY_BYTES = 64 * 2**20  # of the KV cache, taken at the start
MAX_PENDING_SAVES = 256
CHECKSUM_BYTES = 4
ONE_SAVE_SHARE = 3 / 4  # of the disk's budget, so that eviction does not reach the save's own start
BUSY_SHARE = 0.01  # of one core's time, the most that writing to disk takes while replies run
QUIET_SECONDS = 0.05  # with no step, after which it may take all
SNAPSHOT_SPACING = 8  # blocks. Fewer are cheaper to compute again than to keep a state for


class ContextCache:
    """Plain methods run on the main thread, and coroutines in the background.

    A restored block enters the pool as if an earlier request had left it there, so the scheduler
    knows nothing of the store, and computes whatever did not arrive.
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
        self._cache = _open(store)
        self._is_remote = store.kind == "redis"
        self._breaker = Breaker(partial(self._cache.get_many, ["probe"]), "context cache")
        self._write_seconds = QUIET_SECONDS * BUSY_SHARE  # what the last write took
        self._background, self._pace = background, pace
        self._fetching, self._saving = asyncio.Lock(), asyncio.Lock()
        self._restores: dict[bytes, list[Sequence]] = {}  # who waits, by the last block's name
        self._saves: dict[bytes, str] = {}  # their cache salts, by the same names
        self._events: Counter[str] = Counter()
        if self._is_remote:
            self._background.start(self._connect())
            # The first touch of memory can take several times as long as the fetch that fills it.
            blank = memoryview(bytes(self._block_bytes))
            for block in range(min(self._pool.count, READY_BYTES // self._block_bytes)):
                runner.write_block(block, blank)

    def restore(self, sequence: Sequence) -> bool:
        """If true, the sequence will join the scheduler once the store has given what it has."""
        if not (sequence.scope and self._breaker.is_healthy and self._pace.favours_fetching):
            return False
        names = self._names(sequence, sequence.reusable)
        local = self._scheduler.cached_blocks(sequence)
        resumable, _ = latest_snapshot(self._pool, sequence, len(local))
        if len(names) - resumable < MIN_BLOCKS:
            return False
        if names[-1] not in self._restores:
            self._pool.refresh(local)  # or the blocks that arrive might evict them
            self._restores[names[-1]] = []
            restore = self._restore(sequence, names, len(local), resumable)
            self._background.start(restore, is_awaited=True)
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
        if not (sequence.may_store and self._breaker.is_healthy):
            return
        room = self._cache.budget if self._is_remote else int(self._cache.budget * ONE_SAVE_SHARE)
        most = room // (self._block_bytes + CHECKSUM_BYTES)
        names = self._names(sequence, sequence.computed)[:most]
        if self._pool.state_blocks:
            names = self._with_snapshots(sequence, names, most)
        if len(names) < MIN_BLOCKS or names[-1] in self._saves:
            return
        if len(self._saves) == MAX_PENDING_SAVES:
            self._count("failed", len(names))
            return
        self._saves[names[-1]] = sequence.cache_salt
        self._background.start(self._save(sequence.scope, names))

    def forget(self, pattern: str) -> None:
        """Calls off the saves under way, which then take back what they wrote."""
        saves = self._saves.items()
        self._saves = {name: salt for name, salt in saves if not fnmatchcase(salt, pattern)}

    def take_events(self) -> dict[str, int]:
        events, self._events = self._events, Counter()
        return dict(events)

    def _names(self, sequence: Sequence, tokens: int) -> list[bytes]:
        return [sequence.prefix_name(i + 1, self._size) for i in range(tokens // self._size)]

    def _with_snapshots(self, sequence: Sequence, prefixes: list[bytes], most: int) -> list[bytes]:
        """The snapshots that it may be resumed from, as far as they fit, and the KV before them."""
        pool = self._pool
        spacing = min(SNAPSHOT_SPACING, pool.state_blocks)
        parts: list[bytes] = []
        last = 0
        for blocks in sorted({*sequence.snapshot_points, len(prefixes)}):
            fits = blocks <= min(len(prefixes), most - len(parts) - pool.state_blocks)
            if fits and blocks >= last + spacing and pool.find_snapshot(prefixes[blocks - 1]):
                parts += pool.snapshot_names(prefixes[blocks - 1])
                last = blocks
        return prefixes[:last] + parts

    def _count(self, event: str, blocks: int) -> None:
        self._events[event] += blocks

    def _copy_in(
        self, sequence: Sequence, wanted: list[Contents], blocks: list[memoryview], tokens: int
    ) -> None:
        """With these, so many of its tokens have come."""
        for contents, data in zip(wanted, blocks, strict=False):
            if (block := self._pool.adopt(contents)) is not None:
                self._runner.write_block(block, data)
                sequence.restored_tokens = tokens
                self._count("restored", 1)

    def _copy_out(self, names: list[bytes]) -> dict[bytes, bytes]:
        kept = {name: block for name in names if (block := self._pool.find(name)) is not None}
        contents = self._runner.read_blocks(list(kept.values())) if kept else []
        return dict(zip(kept, contents, strict=True))

    def _release(self, last_name: bytes) -> None:
        for sequence in self._restores.pop(last_name):
            self._scheduler.add(sequence)

    def _finish_save(self, last_name: bytes) -> bool:
        """False if it was called off."""
        return self._saves.pop(last_name, None) is not None

    def _report(self, event: str, blocks: int) -> None:
        """From the background."""
        self._background.between_steps(partial(self._count, event, blocks))

    async def _connect(self) -> None:
        try:
            with self._breaker.guard():
                await self._cache.get_many(["probe"])
        except StoreError:
            pass  # the breaker has said so

    async def _restore(
        self, sequence: Sequence, names: list[bytes], local: int, resumable: int
    ) -> None:
        """The pool has the KV of its first `local` blocks, and could resume after `resumable`."""
        try:
            stop = await self._furthest_resumable(sequence.scope, names, resumable)
            if stop > resumable:
                wanted = [sequence.contents(index, self._size) for index in range(local, stop)]
                wanted += map(Contents, self._pool.snapshot_names(names[stop - 1]))
                await self._bring(sequence, wanted, (stop - resumable) * self._size, names[-1])
        finally:
            self._background.between_steps(partial(self._release, names[-1]))

    async def _furthest_resumable(self, scope: str, prefixes: list[bytes], resumable: int) -> int:
        """In blocks. With a recurrent state, KV is of use only up to a snapshot."""
        if not self._pool.state_blocks:
            return len(prefixes)
        keys = [_key(scope, self._pool.snapshot_marker(prefix)) for prefix in prefixes[resumable:]]
        try:
            with self._breaker.guard():
                found = set(range(len(keys))).difference(await self._cache.touch(keys))
                for index in sorted(found, reverse=True):
                    parts = self._pool.snapshot_names(prefixes[resumable + index])
                    if not await self._cache.touch([_key(scope, name) for name in parts]):
                        return resumable + index + 1
        except StoreError:
            self._report("failed", len(keys))
        return resumable

    async def _bring(
        self, sequence: Sequence, wanted: list[Contents], tokens: int, restore: bytes
    ) -> None:
        """Blocks that together spare it so many tokens, for as long as fetching them pays."""
        copies: deque[asyncio.Future[None]] = deque()
        seconds = 0.0
        for start in range(0, len(wanted), self._per_call):
            call = wanted[start : start + self._per_call]
            async with self._fetching:  # restores take turns, so each timing is the store's
                began = time.perf_counter()
                blocks = await self._fetch(sequence.scope, [each.name for each in call])
                seconds += time.perf_counter() - began
            if blocks:
                so_far = tokens * (start + len(blocks)) // len(wanted)
                copy = partial(self._copy_in, sequence, call, blocks, so_far)
                copies.append(self._background.between_steps(copy))
                self._pace.note_fetch(so_far, seconds)
            is_wanted = self._restores[restore] and self._pace.favours_fetching
            if len(blocks) < len(call) or not is_wanted:
                break
            if len(copies) == CALLS_AHEAD:
                await copies.popleft()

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
        """Asks the store what it lacks, which also repairs what has expired or been evicted."""
        keys = [_key(scope, name) for name in names]
        missing: list[bytes] = []
        try:
            async with self._saving:
                await self._give_way()
                with self._breaker.guard():
                    if missing := [names[index] for index in await self._cache.touch(keys)]:
                        await self._send(scope, missing, names[-1])
                        await self._cache.touch(keys)  # a block is no use without those before it
        except StoreError:
            self._report("failed", len(names))
        finally:
            finish = partial(self._finish_save, names[-1])
            is_wanted = await self._background.between_steps(finish)
        if missing and not is_wanted:  # a purge may have passed before the last of it was written
            with contextlib.suppress(StoreError), self._breaker.guard():
                await self._cache.drop([_key(scope, name) for name in missing])

    async def _send(self, scope: str, names: list[bytes], save: bytes) -> None:
        per_step = self._per_call * (CALLS_AHEAD if self._is_remote else 1)
        for start in range(0, len(names), per_step):
            if start:
                await self._give_way()
            if save not in self._saves:
                return
            copy = partial(self._copy_out, names[start : start + per_step])
            blocks = list((await self._background.between_steps(copy)).items())
            began = time.perf_counter()
            for at in range(0, len(blocks), self._per_call):
                keyed = {_key(scope, name): kv for name, kv in blocks[at : at + self._per_call]}
                await self._cache.put_many({k: kv + _checksum(k, kv) for k, kv in keyed.items()})
            self._write_seconds = time.perf_counter() - began
            self._report("saved", len(blocks))

    async def _give_way(self) -> None:
        """Another replica may want the blocks at once. On disk they can wait, since this worker
        has them, and writing takes the cores that replies run on."""
        due = time.monotonic() + self._write_seconds / BUSY_SHARE
        while not self._is_remote and (now := time.monotonic()) < due:
            if self._scheduler.is_idle and now > self._pace.stepped_at + QUIET_SECONDS:
                return
            await asyncio.sleep(QUIET_SECONDS)


def _open(store: ContextStore) -> BlockStore:
    if store.kind == "disk":
        return BlockFiles(Path(store.location), store.budget, store.ttl_seconds)

    from briskgate.store.redis.cache import RedisCache  # its client is slow to import
    from briskgate.store.redis.connection import Connection

    connection = Connection(store.location)
    return RedisCache(connection, store.prefix, "context", store.budget, store.ttl_seconds)


def _key(scope: str, name: bytes) -> str:
    return f"{scope}:{name.hex()}"


def _checksum(key: str, contents: bytes | memoryview) -> bytes:
    """Covers the key too, so that a whole block under the wrong one is caught."""
    return zlib.crc32(contents, zlib.crc32(key.encode())).to_bytes(CHECKSUM_BYTES)
