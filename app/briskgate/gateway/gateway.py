"""A request's life: limits, model, history, cache, generation."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from itertools import product

from briskgate.errors import UnavailableError
from briskgate.gateway.accounts.book import Accounts
from briskgate.gateway.accounts.budgets import most_tokens
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.erasures import Erasures
from briskgate.gateway.cache.responses import ResponseCache
from briskgate.gateway.cache.semantic.cache import SemanticCache
from briskgate.gateway.cache.vectors import VectorCache
from briskgate.gateway.call import Call
from briskgate.gateway.fallback import start_or_fall_back
from briskgate.gateway.history.erasure import Eraser
from briskgate.gateway.history.recall import recall
from briskgate.gateway.history.store import HistoryStore
from briskgate.gateway.in_flight import BytesInFlight
from briskgate.gateway.limits import Charge, Limiter
from briskgate.gateway.meter import Meter
from briskgate.gateway.models.backend import Backend, Job, Prefill
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.output.stopping.deadline import starting_in_time
from briskgate.gateway.reply import OnWait, Reply
from briskgate.gateway.retrieval import Retrieval
from briskgate.settings import Settings
from briskgate.settings.schema import MEGABYTE
from briskgate.settings.types import by_tenant, models_by_tenant
from briskgate.store.contracts import StoreError
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace


class Gateway:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        stores: Stores,
        semantic: SemanticCache | None,
        metrics: Metrics,
    ) -> None:
        self.catalog = catalog
        self.stores = stores
        self.metrics = metrics
        self.limiter = Limiter(stores.buckets)
        self.accounts = Accounts(stores.archive.ledger, stores.spool, metrics)
        self.in_flight = BytesInFlight()
        ttl = settings.response_cache_ttl
        vectors = VectorCache(int(settings.vector_cache_mb * MEGABYTE), ttl)
        self._erasures = erasures = Erasures(stores.notices, catalog, vectors, ttl, metrics)
        self.cache = ResponseCache(stores.responses, semantic, erasures, metrics)
        self.retrieval = Retrieval(catalog, self.limiter, self.accounts, vectors, erasures, metrics)
        self.histories = HistoryStore(stores.archive, self.cache, erasures, self.in_flight, metrics)
        self.eraser = Eraser(self.histories, self.cache, erasures, stores)
        self.set_limits(settings)

    def set_limits(self, settings: Settings) -> None:
        """It may be called again while the gateway runs."""
        rates = {"requests": settings.requests_per_minute, "tokens": settings.tokens_per_minute}
        self.limiter.limits = {kind: by_tenant(each) for kind, each in rates.items()}
        self.accounts.budgets.limits = by_tenant(settings.tokens_per_day)
        self.in_flight.max_body_bytes = int(settings.max_body_mb * MEGABYTE)
        self.histories.quota.megabytes = by_tenant(settings.history_quota_mb)
        self.catalog.granted = models_by_tenant(settings.tenant_models)
        self.metrics.set_accounts(partial(self._list_accounts, settings.tenants))

    def _list_accounts(self, tenants: set[str]) -> Iterator[tuple[str, str]]:
        for tenant, backend in product(tenants, self.catalog.served):
            if self.catalog.allows(tenant, backend):
                yield tenant, backend.name

    @asynccontextmanager
    async def generate(self, call: Call, on_wait: OnWait | None = None) -> AsyncIterator[Reply]:
        """Yields the reply once a model has accepted the request, or raises RequestError.

        Leaving the block, or being cancelled at any stage before it, cancels the reply. `on_wait`
        is called every few seconds before that, while an upstream is thinking.
        """
        with self._hold(call) as (backend, fallback):
            current_trace().model = backend.name
            self.accounts.budgets.require_some_left(call.tenant)
            async with self.limiter.charge(call.tenant, call.request) as charge:
                await self._erasures.catch_up()
                start = partial(self._start, call, charge, on_wait, self._erasures.mark)
                reply = await start_or_fall_back(start, backend, fallback, self.metrics)
                with closing(reply):
                    yield reply

    @contextmanager
    def _hold(self, call: Call) -> Iterator[tuple[Backend, Backend | None]]:
        """The call's model, and its fallback if that could take this call."""

        def can_read(backend: Backend) -> bool:
            return bool(backend.entry.upstreams or not call.local_refusal)

        with self.catalog.hold(call.tenant, call.model, "generate") as (backend, fallback):
            if call.local_refusal and not can_read(backend):
                raise call.local_refusal
            can_stand_in = fallback and can_read(fallback) and not call.request.has_token_ids
            yield backend, fallback if can_stand_in else None

    async def _start(
        self,
        call: Call,
        charge: Charge,
        on_wait: OnWait | None,
        mark: int,
        backend: Backend,
        *,
        may_wait: bool,
    ) -> Reply:
        """`mark` is that of the last erasure before the request came."""
        tenant = call.tenant
        epoch = self._erasures.epoch(tenant, mark)
        request = backend.with_defaults(call.request)
        async with (
            starting_in_time(call.arrived, request.stop.deadline_ms) as due,
            backend.use(),  # loads a lazy model; a generation then keeps it loaded by itself
        ):
            turn = await recall(self.histories, tenant, call.continuation, request, backend)
            if turn.users:
                turn = turn._replace(
                    guard=partial(self.eraser.unless_erased, tenant, turn.users, mark)
                )
            scope = keys.scope(tenant, backend)
            job = Job(turn.request, scope, call.policy, due, call.priority, may_wait, epoch)
            users = (*call.users, *turn.users, *turn.earlier_users)
            owners = self._erasures.owners(tenant, users, mark)
            worst_case = partial(most_tokens, job.request, backend.stated_context)
            bill = await self.accounts.open_bill(tenant, backend.entry, worst_case)
            try:
                source = await self.cache.share_or_start(job, backend, owners)
            except BaseException:
                bill.settle(None)
                raise
        meter = Meter(backend.name, job.request, source, call.arrived, self.metrics)
        reply = Reply(backend.name, source, turn, charge, bill, meter)
        try:
            await reply.accepted(on_wait)
        except BaseException:
            reply.close()
            raise
        return reply

    async def prefill(self, call: Call) -> Prefill:
        """Computes the prompt ahead of its request. Nothing is generated or stored."""
        with self._hold(call) as (backend, _):
            self.accounts.budgets.require_some_left(call.tenant)
            await self._erasures.catch_up()
            epoch = self._erasures.epoch(call.tenant, self._erasures.mark)
            request = backend.with_defaults(call.request)
            async with backend.use():
                turn = await recall(
                    self.histories, call.tenant, call.continuation, request, backend
                )
                scope = keys.scope(call.tenant, backend)
                done = await backend.prefill(Job(turn.request, scope, call.policy, epoch=epoch))
        return done._replace(dropped_turns=turn.skipped_turns + done.dropped_turns)

    async def count_tokens(self, call: Call) -> int | None:
        """None if only an upstream could say."""
        with self._hold(call) as (backend, _):
            request = backend.with_system_prompt(backend.with_defaults(call.request))
            async with backend.use():
                return await backend.count_tokens(request)

    async def purge(self, tenant: str | None, model: str | None) -> tuple[int, int]:
        """Returns how many replies and KV blocks went. None is any tenant, or any model."""
        pattern = keys.pattern(tenant, model)
        await self._erasures.post_copies(tenant, model)  # first, so that workers stop saving
        try:
            replies = await self.cache.purge(pattern)
            blocks = await self.stores.purge_context(pattern)
        except StoreError as error:
            raise UnavailableError(
                "The cache's store is out of reach.", code="store_unavailable"
            ) from error
        return replies, blocks

    async def start(self) -> None:
        """Returns once every model can answer, or raises StartupError."""
        await self.stores.start()
        await self.accounts.start()
        await self._erasures.start()
        await self.cache.start()
        await self.catalog.start()
        self.in_flight.measure_memory()
        if self.cache.semantic:
            self.cache.semantic.start()

    async def close(self) -> None:
        """Stops the models, which fails any reply that is still running, and then the stores."""
        await self.catalog.close()
        await self.limiter.close()
        await self.accounts.close()
        await self._erasures.close()
        await self.cache.close()
        await self.stores.close()
