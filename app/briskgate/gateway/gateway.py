"""A request's life: limits, model, history, cache, generation."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial

from briskgate.errors import UnavailableError
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.local_copies import LocalCopies
from briskgate.gateway.cache.responses import ResponseCache
from briskgate.gateway.cache.semantic.cache import SemanticCache
from briskgate.gateway.cache.vectors import VectorCache
from briskgate.gateway.call import Call
from briskgate.gateway.fallback import start_or_fall_back
from briskgate.gateway.history.recall import recall
from briskgate.gateway.history.store import HistoryStore
from briskgate.gateway.limits import Charge, Limiter
from briskgate.gateway.meter import Meter
from briskgate.gateway.models.backend import Backend, Job, Prefill
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.output.stopping.deadline import starting_in_time
from briskgate.gateway.reply import OnWait, Reply
from briskgate.gateway.retrieval import Retrieval
from briskgate.store.contracts import StoreError
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace


class Gateway:
    def __init__(
        self,
        catalog: Catalog,
        stores: Stores,
        limiter: Limiter,
        metrics: Metrics,
        history_quota_mb: Mapping[str, int],
        vectors: VectorCache | None = None,
        semantic: SemanticCache | None = None,
    ) -> None:
        self.catalog = catalog
        self.stores = stores
        self.metrics = metrics
        self.cache = ResponseCache(stores.responses, semantic, metrics)
        vectors = vectors or VectorCache(0, 0)
        self.retrieval = Retrieval(catalog, limiter, vectors, metrics)
        self._copies = LocalCopies(catalog, vectors, stores, metrics)
        self.histories = HistoryStore(
            stores.archive, self.cache, self._copies, history_quota_mb, metrics
        )
        self.limiter = limiter

    @asynccontextmanager
    async def generate(self, call: Call, on_wait: OnWait | None = None) -> AsyncIterator[Reply]:
        """Yields the reply once a model has accepted the request, or raises RequestError.

        Leaving the block, or being cancelled at any stage before it, cancels the reply. `on_wait`
        is called every few seconds before that, while an upstream is thinking.
        """
        backend = self._resolve(call)
        current_trace().model = backend.name
        async with self.limiter.charge(call.tenant, call.request) as charge:
            start = partial(self._start, call, charge, on_wait)
            fallback = self._fallback(backend, call)
            with closing(await start_or_fall_back(start, backend, fallback, self.metrics)) as reply:
                yield reply

    def _resolve(self, call: Call) -> Backend:
        backend = self.catalog.resolve(call.model, "generate")
        if call.local_refusal and not backend.entry.upstreams:
            raise call.local_refusal
        return backend

    def _fallback(self, backend: Backend, call: Call) -> Backend | None:
        if not (fallback := self.catalog.fallback_of(backend)) or call.request.has_token_ids:
            return None
        can_read_it = fallback.entry.upstreams or not call.local_refusal
        return fallback if can_read_it and fallback.can("generate") else None

    async def _start(
        self,
        call: Call,
        charge: Charge,
        on_wait: OnWait | None,
        backend: Backend,
        *,
        may_wait: bool,
    ) -> Reply:
        request = backend.with_defaults(call.request)
        async with (
            starting_in_time(call.arrived, request.stop.deadline_ms) as due,
            backend.use(),  # loads a lazy model; a generation then keeps it loaded by itself
        ):
            turn = await recall(self.histories, call.tenant, call.continuation, request, backend)
            scope = keys.scope(call.tenant, backend)
            job = Job(turn.request, scope, call.policy, due, call.priority, may_wait)
            source = await self.cache.share_or_start(job, backend)
        meter = Meter(backend.name, job.request, source, call.arrived, self.metrics)
        reply = Reply(backend.name, source, turn, charge, meter)
        try:
            await reply.accepted(on_wait)
        except BaseException:
            reply.close()
            raise
        return reply

    async def prefill(self, call: Call) -> Prefill:
        """Computes the prompt ahead of its request. Nothing is generated or stored."""
        backend = self._resolve(call)
        request = backend.with_defaults(call.request)
        async with backend.use():
            turn = await recall(self.histories, call.tenant, call.continuation, request, backend)
            done = await backend.prefill(turn.request, keys.scope(call.tenant, backend))
        return done._replace(dropped_turns=turn.skipped_turns + done.dropped_turns)

    async def purge(self, tenant: str | None, model: str | None) -> tuple[int, int]:
        """Returns how many replies and KV blocks went. None is any tenant, or any model."""
        name = self.catalog.resolve(model).name if model else None
        pattern = keys.pattern(tenant, name)
        try:
            replies = await self.cache.purge(pattern)
            blocks = await self.stores.context.purge(pattern) if self.stores.context else 0
        except StoreError as error:
            raise UnavailableError(
                "The cache's store is out of reach.", code="store_unavailable"
            ) from error
        finally:
            await self._copies.erase(tenant, name)
        return replies, blocks

    async def start(self) -> None:
        """Returns once every model can answer, or raises StartupError."""
        await self.stores.start()
        self._copies.start()
        await self.cache.start()
        await self.catalog.start()
        if self.cache.semantic:
            self.cache.semantic.start()

    async def close(self) -> None:
        """Stops the models, which fails any reply that is still running, and then the stores."""
        await self.catalog.close()
        await self.limiter.close()
        await self.cache.close()
        await self.stores.close()
