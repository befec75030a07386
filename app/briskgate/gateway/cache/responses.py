"""The response cache. A store that fails makes it miss, and never fails a reply."""

import asyncio
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

import msgspec

from briskgate.gateway.events import Completion
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend
from briskgate.gateway.request import Chat, Prompt, Request
from briskgate.hashing import digest
from briskgate.store.breaker import Breaker
from briskgate.store.contracts import Cache, StoreError
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed

MAX_ENTRY_BYTES = 2**20
MAX_PENDING_WRITES = 256

_decoder = msgspec.msgpack.Decoder(Completion)


def cache_key(scope: str, model: Backend, request: Request) -> str | None:
    """None if the reply is not to be cached."""
    entry = model.entry
    if not (model.is_greedy(request) or request.seed is not None or entry.cache_sampled):
        return None
    if is_loose := entry.cache_matching == "loose" and not request.echo:
        request = msgspec.structs.replace(request, prompts=list(map(_loosen, request.prompts)))
    return f"{scope}:{digest(model.date, entry.max_prompt_tokens, is_loose, request)}"


def _loosen(prompt: Prompt) -> Prompt:
    def fold(text: str) -> str:
        return " ".join(text.casefold().split())

    if isinstance(prompt, Chat):
        replace, messages = msgspec.structs.replace, prompt.messages
        folded = [replace(m, content=fold(m.content)) if m.role == "user" else m for m in messages]
        return replace(prompt, messages=folded)
    return fold(prompt) if isinstance(prompt, str) else prompt


class ResponseCache:
    """An answer is found at each stage of its life: in flight, waiting to be written, stored."""

    def __init__(self, store: Cache, metrics: Metrics) -> None:
        self.store, self.breaker = store, Breaker(partial(store.get, "probe"), "response cache")
        self._errors = metrics.store_errors
        self._in_flight: dict[str, Generation] = {}
        self._pending: dict[str, tuple[bytes, asyncio.Task[None]]] = {}

    def find_here(self, key: str) -> Generation | None:
        """Without the store, and so without letting another request slip in."""
        if key in self._pending:
            return Generation.replay(_decoder.decode(self._pending[key][0]))
        generation = self._in_flight.get(key)
        return generation if generation and not generation.has_deadline else None

    async def find(self, key: str) -> Generation | None:
        if (found := self.find_here(key)) or not self.breaker.is_healthy:
            return found
        try:
            with Timed("store"), self.breaker.guard():
                value = await self.store.get(key)
            return Generation.replay(_decoder.decode(value)) if value else None
        except StoreError:
            self._errors.labels("read").inc()
        except msgspec.DecodeError:
            self._errors.labels("decode").inc()
        return None

    def track(self, key: str, generation: Generation) -> None:
        """Share it while it runs, and store it in the background if it completes."""
        self._in_flight[key] = generation
        generation.on_end.append(partial(self._land, key, generation))

    async def forget(self, keys: list[str]) -> None:
        """If the store is down, they are left to expire."""
        await self._recall_writes(set(keys).__contains__)
        try:
            with self.breaker.guard():
                await self.store.drop(keys)
        except StoreError:
            self._errors.labels("write").inc()

    async def purge(self, pattern: str) -> int:
        """Raises StoreError."""
        await self._recall_writes(lambda key: fnmatchcase(key, pattern))
        return await self.store.purge(pattern)

    async def close(self) -> None:
        await self._recall_writes(lambda _: True)
        await self.breaker.close()

    async def _recall_writes(self, matches: Callable[[str], bool]) -> None:
        """After this, no matching key reaches the store from a request that began before."""
        for key in list(filter(matches, self._in_flight)):
            del self._in_flight[key]
        if writes := [task for key, (_, task) in self._pending.items() if matches(key)]:
            await asyncio.wait(writes)

    def _land(self, key: str, generation: Generation) -> None:
        if self._in_flight.get(key) is not generation:
            return
        del self._in_flight[key]
        if generation.outcome != "completed" or not self.breaker.is_healthy:
            return
        completion = generation.completion()
        if any(choice.stop_reason == "deadline" for choice in completion.choices):
            return
        value = msgspec.msgpack.encode(completion)
        if len(value) > MAX_ENTRY_BYTES or key in self._pending:
            return
        if len(self._pending) == MAX_PENDING_WRITES:
            self._errors.labels("backlog").inc()
            return
        self._pending[key] = value, asyncio.create_task(self._write(key, value))

    async def _write(self, key: str, value: bytes) -> None:
        try:
            with self.breaker.guard():
                await self.store.put(key, value)
        except StoreError:
            self._errors.labels("write").inc()
        finally:
            del self._pending[key]
