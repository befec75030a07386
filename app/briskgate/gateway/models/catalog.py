"""The configured models, by name, and which of them each tenant may use."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from briskgate.errors import InvalidRequestError, NotFoundError, StartupError, UnavailableError
from briskgate.gateway.models.backend import Backend
from briskgate.protocol import Task
from briskgate.settings import ModelEntry
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

# Models start together, so that a slow one holds up no other. Each has this much of a lead on the
# next, so that the earlier ones in the config are first to claim memory.
HEAD_START_SECONDS = 2
DRAIN_CHECK_SECONDS = 0.1
USES: dict[Task | None, str] = {
    "generate": "generates text, at /v1/chat/completions",
    "embed": "gives embeddings, at /v1/embeddings",
    "rerank": "ranks documents, at /v1/rerank",
}


class BackendMaker(Protocol):
    def make(self, entry: ModelEntry, base: Backend | None) -> Backend:
        """`base` is that of an adapter."""

    async def close(self) -> None:
        """Ends what its backends share."""


class Catalog:
    def __init__(
        self, maker: BackendMaker, served: Sequence[ModelEntry], unlisted: Sequence[ModelEntry] = ()
    ) -> None:
        """The `unlisted` are for the gateway's own use. It can answer without them."""
        self.granted: Mapping[str, set[str]] = {}  # names by tenant. One that is absent has all
        self.unlisted = [maker.make(entry, None) for entry in unlisted]
        self._maker = maker
        self._retiring: dict[Backend, asyncio.Task[None]] = {}
        self.has_started = False
        self.served: list[Backend] = []
        self._serve(self._backends_for(served))

    @property
    def backends(self) -> list[Backend]:
        return [*self.served, *self.unlisted, *self._retiring]

    @property
    def is_ready(self) -> bool:
        """Whether every model can answer, by itself or through its fallback."""
        return self.has_started and all(map(self._can_answer, self.served))

    def allows(self, tenant: str | None, backend: Backend) -> bool:
        """A model is granted whole, by any of its names. A tenant of None has all."""
        names = self.granted.get(tenant or "")
        return names is None or not names.isdisjoint((backend.name, *backend.entry.aliases))

    def names_for(self, tenant: str | None) -> list[str]:
        return [name for name, backend in self.by_name.items() if self.allows(tenant, backend)]

    def resolve(
        self, name: str | None, task: Task | None = None, *, tenant: str | None = None
    ) -> Backend:
        """With no name, the only model that there is for the task."""
        allowed = [each for each in self.served if self.allows(tenant, each)]
        able = [each for each in allowed if not task or each.can(task)]
        candidates = able or allowed
        only = candidates[0] if not name and len(candidates) == 1 else None
        backend = self.by_name.get(name or "", only)
        if backend and backend in able:
            return backend
        if backend and backend in allowed:
            raise _wrong_task(backend, able)
        served_here = f"Served here: {', '.join(self.names_for(tenant))}."
        if not name and not self.has_started and any(each.task is None for each in allowed):
            raise UnavailableError("The models are still loading.", code="model_loading")
        if not name:
            raise InvalidRequestError(f"Name a model. {served_here}", param="model")
        raise NotFoundError(
            f"The model {name[:200]!r} does not exist. {served_here}",
            param="model",
            code="model_not_found",
        )

    @contextmanager
    def hold(self, tenant: str, name: str | None, task: Task) -> Iterator[list[Backend]]:
        """A model, and the fallbacks that the tenant may use. No update closes them meanwhile."""
        backend = self.resolve(name, task, tenant=tenant)
        fallbacks = self._fallbacks_of(backend, task)
        held = [backend, *(each for each in fallbacks if self.allows(tenant, each))]
        for each in held:
            each.holders += 1
        try:
            yield held
        finally:
            for each in held:
                each.holders -= 1

    async def start(self) -> None:
        await self._start_all(self.backends)
        self.has_started = True
        self._warn_of_unusable_fallbacks()

    async def update(self, entries: Sequence[ModelEntry]) -> None:
        """Starts the models that are new or changed, and then serves just these, all at once.

        If one cannot start, it raises StartupError and nothing has changed. A model that is no
        longer served finishes its requests first.
        """
        backends = self._backends_for(entries)
        new = [each for each in backends if each not in self.served]
        try:
            await self._start_all(new)
        except BaseException:
            await asyncio.gather(*(each.close() for each in new))
            raise
        for backend in set(self.served).difference(backends):
            self._retiring[backend] = asyncio.create_task(self._retire(backend))
        for backend, entry in zip(backends, entries, strict=True):
            backend.take(entry)
        self._serve(backends)
        self._warn_of_unusable_fallbacks()

    async def close(self) -> None:
        self.has_started = False
        await asyncio.gather(*(backend.close() for backend in self.backends))
        await cancel_all(self._retiring.values())
        await self._maker.close()

    def _backends_for(self, entries: Sequence[ModelEntry]) -> list[Backend]:
        """Those that are running, where they can go on. A base comes before its adapters."""
        running = {each.name: each for each in self.served}
        found: dict[str, Backend] = {}
        for entry in entries:
            base = found[entry.lora.base] if entry.lora else None
            old = running.get(entry.served_name)
            kept = old if old and old.base in (base, None) and old.can_take(entry) else None
            found[entry.served_name] = kept or self._maker.make(entry, base)
        return list(found.values())

    def _serve(self, backends: list[Backend]) -> None:
        for backend in self.served:
            backend.gauges.hide()
        self.served = backends
        self.by_name = {
            name: each for each in backends for name in (each.name, *each.entry.aliases)
        }
        for backend in (*backends, *self.unlisted):
            backend.gauges.show()

    async def _retire(self, backend: Backend) -> None:
        while backend.is_busy:  # noqa: ASYNC110
            await asyncio.sleep(DRAIN_CHECK_SECONDS)
        await backend.close()
        del self._retiring[backend]
        log.info("The earlier %s has finished its requests, and is closed", backend.name)

    async def _start_all(self, backends: list[Backend]) -> None:
        """Raises the error of the first model that fails, and gives up on the others."""
        try:
            async with asyncio.TaskGroup() as starts:
                for backend in sorted(backends, key=_start_order):
                    start = starts.create_task(self._start(backend))
                    if not (backend.entry.upstreams or backend.base):
                        await asyncio.wait([start], timeout=HEAD_START_SECONDS)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _start(self, backend: Backend) -> None:
        try:
            await backend.start()
        except StartupError as error:
            if self.backends == [backend]:
                raise
            raise StartupError(f"{backend.name}: {error}") from None

    def _fallbacks_of(self, backend: Backend, task: Task | None = None) -> list[Backend]:
        named = dict.fromkeys(filter(None, map(self.by_name.get, backend.entry.fallbacks)))
        return [each for each in named if _can_stand_in(each, backend, task)]

    def _can_answer(self, backend: Backend) -> bool:
        return any(each.is_ready for each in (backend, *self._fallbacks_of(backend)))

    def _warn_of_unusable_fallbacks(self) -> None:
        for backend in self.served:
            for name in backend.entry.fallbacks:
                if self.by_name.get(name) not in self._fallbacks_of(backend):
                    log.warning(
                        "%s will not fall back on %s, which has another task or other vectors",
                        *(backend.name, name),
                    )


def _can_stand_in(fallback: Backend, backend: Backend, task: Task | None) -> bool:
    """For this task, which by default is the one that either is known for.

    Two models' vectors cannot be compared, and a client would store them side by side.
    """
    task = task or backend.task or fallback.task
    if task == "embed" and not _is_same_checkpoint(backend.entry, fallback.entry):
        return False
    return not task or fallback.can(task)


def _is_same_checkpoint(one: ModelEntry, other: ModelEntry) -> bool:
    """A name means the same weights only where one of the two loads them by that name."""

    def checkpoint(entry: ModelEntry) -> tuple[object, ...]:
        names = {each.model or entry.model for each in entry.upstreams} or {entry.model}
        return names, entry.revision, entry.adapter, entry.model_kwargs, entry.chat_template

    return checkpoint(one) == checkpoint(other) and not (one.upstreams and other.upstreams)


def _wrong_task(backend: Backend, able: list[Backend]) -> InvalidRequestError:
    others = ", ".join(each.name for each in able) or "no model that is served here"
    return InvalidRequestError(
        f"{backend.name} {USES[backend.task]}. This route takes {others}.",
        param="model",
        code="wrong_model_kind",
    )


def _start_order(backend: Backend) -> tuple[bool, bool]:
    """Upstreams first, since they take no memory, and lazy models last."""
    return not backend.entry.upstreams, backend.entry.lazy
