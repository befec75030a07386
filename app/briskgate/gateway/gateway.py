"""A request's life: limits, model, history, cache, generation."""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

from briskgate.errors import OverloadedError, UnavailableError
from briskgate.gateway.accounts.bill import Bill, Payer
from briskgate.gateway.accounts.book import Accounts
from briskgate.gateway.accounts.counts import most_usage
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.erasures import Erasures
from briskgate.gateway.cache.responses import Lookup, ResponseCache, Source
from briskgate.gateway.cache.semantic.cache import SemanticCache
from briskgate.gateway.cache.vectors import VectorCache
from briskgate.gateway.fallback import Route
from briskgate.gateway.history.erasure import Eraser
from briskgate.gateway.history.recall import recall
from briskgate.gateway.history.store import HistoryStore
from briskgate.gateway.history.turn import Continuation, Turn
from briskgate.gateway.in_flight import BytesInFlight
from briskgate.gateway.limits import Buckets, Limiter
from briskgate.gateway.models.backend import Backend, Job, Prefill, Preview
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.occupancy import Occupancy
from briskgate.gateway.offload import offload
from briskgate.gateway.output.stopping.deadline import starting_in_time
from briskgate.gateway.reply import OnWait, Reply
from briskgate.gateway.request import CachePolicy, Request
from briskgate.gateway.retrieval import Retrieval
from briskgate.gateway.watchers import KeepAlive, Meter, bill_when_ended
from briskgate.settings import Settings
from briskgate.settings.schema import MEGABYTE
from briskgate.settings.types import by_tenant, models_by_tenant
from briskgate.store.contracts import StoreError
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace

LONG_WAIT_SECONDS = 0.02  # in which a reply could be made, and be gone from those in flight


class Call(NamedTuple):
    """A request, with who sent it and how to serve it. Only `request` goes into the cache key."""

    tenant: str
    model: str | None  # as the client named it
    request: Request
    arrived: float  # by perf_counter
    policy: CachePolicy = CachePolicy()
    priority: int = 0
    users: Sequence[str] = ()  # the person who asked, by each name that the client gave
    continuation: Continuation | None = None  # if set, its items stand for the chat's messages
    key: str = ""  # as usage names it
    person: str | None = None  # one who signed in, and so reaches only their own history


class Gateway:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        stores: Stores,
        semantic: SemanticCache | None,
        metrics: Metrics,
        occupancy: Occupancy,
        buckets: Buckets | None = None,
    ) -> None:
        self.catalog = catalog
        self.stores = stores
        self.metrics = metrics
        self.limiter = Limiter(stores.buckets or buckets)
        self.in_flight = BytesInFlight(occupancy)
        ttl = settings.response_cache_ttl
        vectors = VectorCache(int(settings.vector_cache_mb * MEGABYTE), ttl)
        self.erasures = erasures = Erasures(stores.notices, catalog, vectors, ttl, metrics)
        self.accounts = Accounts(stores.archive.ledger, stores.spool, erasures, metrics)
        self.cache = ResponseCache(stores.responses, semantic, erasures, metrics)
        self.retrieval = Retrieval(catalog, self.limiter, self.accounts, vectors, erasures, metrics)
        self.histories = HistoryStore(stores.archive, self.cache, erasures, self.in_flight, metrics)
        self.eraser = Eraser(self.histories, self.cache, self.accounts, erasures, stores)
        self.set_limits(settings)

    def set_limits(self, settings: Settings) -> None:
        """It may be called again while the gateway runs."""
        rates = {"requests": settings.requests_per_minute, "tokens": settings.tokens_per_minute}
        self.limiter.limits = {kind: by_tenant(each) for kind, each in rates.items()}
        self.accounts.set_budgets(settings)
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

        Leaving the block, or being cancelled at any stage before it, cancels the reply. Leaving it
        after the whole reply stores the turn, so a client should get the reply's end only then.
        `on_wait` is called every few seconds before the block, while a model is silent.
        """
        tenant = call.tenant
        async with AsyncExitStack() as held:
            route = Route(held.enter_context(self._hold(call)), self.metrics)
            self.accounts.require_tokens_left(tenant)
            charge = await held.enter_async_context(self.limiter.charge(tenant, call.request))
            await self.erasures.catch_up()
            mark = self.erasures.mark  # of the last erasure before this request

            for backend in route:
                with route, ExitStack() as attempt:
                    request = backend.with_defaults(call.request)
                    deadline = starting_in_time(call.arrived, request.stop.deadline_ms)
                    async with deadline as due, backend.use():
                        turn = await self._recall(call, request, backend)
                        job = self._job(call, turn, backend, mark, route, due)
                        bill = attempt.enter_context(self._bill(call, turn, backend, mark))
                        await bill.reserve("tokens")
                        owners = self.erasures.owners(tenant, (*call.users, *turn.people), mark)
                        lookup = await self.cache.look_up(job, backend, owners)
                        source = lookup.found or await self._start(lookup, bill)

                    route.follow(source.generation)
                    reply = Reply(backend.name, source, turn, charge.allowances, route.passed_over)
                    Meter(reply, job.request, call.arrived, self.metrics)
                    bill_when_ended(reply, bill, charge)
                    attempt.enter_context(reply)
                    attempt.enter_context(KeepAlive(reply, backend.entry))
                    await reply.accepted(on_wait)
                    held.push(attempt.pop_all())
                    break

            yield reply
            if reply.outcome == "completed" and turn.is_stored:
                guard = self.eraser.unless_erased(tenant, turn.users, mark)
                await turn.store(reply.answer(), guard)

    async def _start(self, lookup: Lookup, bill: Bill) -> Source:
        """An identical request may have started while this one waited for money or was being
        encoded. Nothing is awaited between that last look and the start."""
        asked_at = time.monotonic()
        refusal = None
        try:
            await bill.reserve("spend")
        except OverloadedError as error:
            refusal = error
        if refusal or time.monotonic() > asked_at + LONG_WAIT_SECONDS:
            lookup = await self.cache.look_up(lookup.job, lookup.backend, lookup.owners)
            if lookup.found:
                return lookup.found
        if refusal:
            raise refusal
        backend = lookup.backend
        job = await backend.triage(lookup.job)
        encoded = await backend.encode(job)
        return self.cache.join(lookup) or self.cache.keep(lookup, backend.submit(job, encoded))

    @contextmanager
    def _hold(self, call: Call) -> Iterator[list[Backend]]:
        """The call's model, and those of its fallbacks that could take this call."""
        request = call.request
        with self.catalog.hold(call.tenant, call.model, "generate") as (backend, *fallbacks):
            current_trace().model = backend.name
            if refusal := backend.refusal(request, is_fallback=False):
                raise refusal
            able = [each for each in fallbacks if not each.refusal(request, is_fallback=True)]
            yield [backend] if able and request.has_token_ids else [backend, *able]

    async def _recall(self, call: Call, request: Request, backend: Backend) -> Turn:
        return await recall(
            self.histories.of(call.tenant, call.person), call.continuation, request, backend
        )

    def _bill(self, call: Call, turn: Turn, backend: Backend, mark: int) -> Bill:
        payer = Payer(call.tenant, call.key, next(iter(call.users or turn.users), ""), mark)
        worst_case = partial(most_usage, turn.request, backend.stated_context)
        return self.accounts.bill(payer, backend.entry, worst_case)

    def _job(
        self,
        call: Call,
        turn: Turn,
        backend: Backend,
        mark: int,
        route: Route,
        due: float | None = None,
    ) -> Job:
        return Job(
            turn.request,
            keys.scope(call.tenant, backend),
            call.policy,
            priority=call.priority,
            due=due,
            has_fallback=route.has_next,
            epoch=self.erasures.epoch(call.tenant, mark),
            conversation_id=call.continuation.conversation_id if call.continuation else None,
            requested=None if backend is route.requested else route.requested,
        )

    async def prefill(self, call: Call) -> Prefill:
        """Computes the prompt ahead of its request. Nothing is generated or stored."""
        self.accounts.require_tokens_left(call.tenant)
        async with self._rehearse(call) as (backend, turn, job):
            done = await backend.prefill(job)
        return done._replace(dropped_turns=turn.skipped_turns + done.dropped_turns)

    async def preview(self, call: Call) -> Preview:
        async with self._rehearse(call) as (backend, turn, job):
            preview = await backend.preview(job)
        return preview._replace(dropped_turns=turn.skipped_turns + preview.dropped_turns)

    async def count_tokens(self, call: Call) -> tuple[int, bool]:
        """And whether that is exact. If the model cannot say, it is a guess from the length."""
        async with self._rehearse(call) as (backend, turn, _):
            if (exact := await backend.count_tokens(turn.request)) is not None:
                return exact, True
        return await offload(turn.request.guess_prompt_tokens), False

    @asynccontextmanager
    async def _rehearse(self, call: Call) -> AsyncIterator[tuple[Backend, Turn, Job]]:
        """A request's life up to its job, on the model that it names."""
        with self._hold(call) as (backend, *_):
            await self.erasures.catch_up()
            mark = self.erasures.mark
            async with backend.use():
                turn = await self._recall(call, backend.with_defaults(call.request), backend)
                route = Route([backend], self.metrics)
                yield backend, turn, self._job(call, turn, backend, mark, route)

    async def purge(self, tenant: str | None, model: str | None) -> tuple[int, int]:
        """Returns how many replies and KV blocks went. None is any tenant, or any model."""
        pattern = keys.pattern(tenant, model)
        await self.erasures.post_copies(tenant, model)  # first, so that workers stop saving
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
        await self.erasures.start()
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
        await self.erasures.close()
        await self.cache.close()
        await self.stores.close()
