"""The configured models, by name."""

import asyncio
from collections.abc import Sequence

from briskgate.errors import InvalidRequestError, NotFoundError, StartupError
from briskgate.gateway.models.backend import Backend
from briskgate.protocol import Task

# Models start together, so that a slow one holds up no other. Each has this much of a lead on the
# next, so that the earlier ones in the config are first to claim memory.
HEAD_START_SECONDS = 2
USES: dict[Task | None, str] = {
    "generate": "generates text, at /v1/chat/completions",
    "embed": "gives embeddings, at /v1/embeddings",
    "rerank": "ranks documents, at /v1/rerank",
}


class Catalog:
    def __init__(self, backends: list[Backend], unlisted: Sequence[Backend] = ()) -> None:
        """The `unlisted` are for the gateway's own use. It can answer without them."""
        self.served = backends
        self.backends = [*backends, *unlisted]
        self.by_name = {
            name: backend for backend in backends for name in (backend.name, *backend.entry.aliases)
        }
        self._has_started = False

    @property
    def is_ready(self) -> bool:
        """Whether every model can answer, by itself or through its fallback."""
        return self._has_started and all(map(self._can_answer, self.served))

    def resolve(self, name: str | None, task: Task | None = None) -> Backend:
        """With no name, the only model that there is for the task."""
        able = [each for each in self.served if not task or each.can(task)]
        candidates = able or self.served
        only = candidates[0] if not name and len(candidates) == 1 else None
        if backend := self.by_name.get(name or "", only):
            if backend not in able:
                raise _wrong_task(backend, able)
            return backend
        served_here = f"Served here: {', '.join(self.by_name)}."
        if not name:
            raise InvalidRequestError(f"Name a model. {served_here}", param="model")
        raise NotFoundError(
            f"The model {name[:200]!r} does not exist. {served_here}",
            param="model",
            code="model_not_found",
        )

    def fallback_of(self, backend: Backend) -> Backend | None:
        return self.by_name.get(backend.entry.fallback or "")

    async def start(self) -> None:
        """Raises the error of the first model that fails, and gives up on the others."""
        try:
            async with asyncio.TaskGroup() as starts:
                for backend in sorted(self.backends, key=_start_order):
                    start = starts.create_task(self._start(backend))
                    if not backend.entry.upstreams:
                        await asyncio.wait([start], timeout=HEAD_START_SECONDS)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._has_started = True

    async def close(self) -> None:
        self._has_started = False
        await asyncio.gather(*(backend.close() for backend in self.backends))

    async def _start(self, backend: Backend) -> None:
        try:
            await backend.start()
        except StartupError as error:
            if len(self.backends) == 1:
                raise
            raise StartupError(f"{backend.name}: {error}") from None

    def _can_answer(self, backend: Backend) -> bool:
        fallback = self.fallback_of(backend)
        return backend.is_ready or bool(fallback and fallback.is_ready)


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
