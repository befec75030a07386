"""The generations that one model is running."""

import asyncio
from collections.abc import Awaitable, Iterator

from briskgate.errors import shutting_down
from briskgate.gateway.generation import Generation
from briskgate.protocol import ContextStore
from briskgate.telemetry.metrics import Metrics


class RunningGenerations:
    """Each has a task of its own, since it may outlive the request that started it."""

    def __init__(
        self, model: str, metrics: Metrics, cached_in: str, store: ContextStore | None = None
    ) -> None:
        self._cached_in = cached_in
        self._model = model
        self._metrics = metrics
        self._restored_from = store.kind if store else ""
        self._tasks: dict[asyncio.Task[None], tuple[str, Generation]] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def scopes(self) -> Iterator[str]:
        return (scope for scope, _ in self._tasks.values())

    def add(self, scope: str, generation: Generation, work: Awaitable[None]) -> None:
        """`work` returns once the generation has ended and what it held is released."""
        task = asyncio.create_task(self._run(generation, work))
        self._tasks[task] = (scope, generation)
        task.add_done_callback(self._tasks.pop)

    async def close(self) -> None:
        for _, generation in self._tasks.values():
            generation.emit(shutting_down())
        await asyncio.gather(*self._tasks)

    async def _run(self, generation: Generation, work: Awaitable[None]) -> None:
        await work
        self._count(generation)

    def _count(self, generation: Generation) -> None:
        """Its tokens count once, however many requests shared it."""
        metrics = self._metrics
        usage = generation.usage
        restored = usage.restored_tokens
        for source, tokens in (
            ("computed", usage.prompt_tokens - usage.cached_tokens),
            (self._cached_in, usage.cached_tokens - restored),
            (self._restored_from, restored),
        ):
            if tokens > 0:  # an upstream can claim anything
                metrics.prompt_tokens.labels(self._model, source).inc(tokens)
        metrics.generation_tokens.labels(self._model).inc(max(0, usage.completion_tokens))
        for reason in generation.stop_reasons:
            metrics.stop_reasons.labels(self._model, reason).inc()
