"""The life of a request to a pooling model: limits, model, cache, workers or upstreams."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from briskgate.gateway.accounts.bill import Payer
from briskgate.gateway.accounts.book import Accounts
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.erasures import Erasures
from briskgate.gateway.cache.vectors import VectorCache
from briskgate.gateway.events import Usage
from briskgate.gateway.fallback import Route
from briskgate.gateway.limits import Allowance, Limiter
from briskgate.gateway.models.backend import Backend, PoolingJob
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.offload import offload
from briskgate.gateway.pooling import Embedding, EmbedRequest, Ranking, RerankRequest, Vector
from briskgate.gateway.request import CachePolicy
from briskgate.hashing import digest
from briskgate.protocol import Task
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace

Result = TypeVar("Result")


class PoolingCall(NamedTuple):
    tenant: str
    model: str | None  # as the client named it
    arrived: float  # by perf_counter
    policy: CachePolicy
    key: str = ""  # as usage names it
    user: str = ""


class Work(NamedTuple):
    texts: int
    tokens: int
    cached_texts: int = 0
    cached_tokens: int = 0
    cache: Literal["hit", "miss", "bypass"] = "bypass"  # a hit if no text was computed


Begin = Callable[[], Awaitable[None]]  # called before any work that the cache does not spare
Run = Callable[[Backend, PoolingJob, Begin], Awaitable[tuple[Result, Work]]]


class Pooled(NamedTuple, Generic[Result]):
    model: str
    result: Result
    work: Work
    allowances: list[Allowance]


class Retrieval:
    def __init__(
        self,
        catalog: Catalog,
        limiter: Limiter,
        accounts: Accounts,
        vectors: VectorCache,
        erasures: Erasures,
        metrics: Metrics,
    ) -> None:
        self._catalog = catalog
        self._limiter = limiter
        self._accounts = accounts
        self._vectors = vectors
        self._erasures = erasures
        self._metrics = metrics

    async def embed(self, call: PoolingCall, request: EmbedRequest) -> Pooled[list[Vector]]:
        has_ids = any(isinstance(each, list) for each in request.inputs)
        run = partial(self._embed, request)
        return await self._serve(call, "embed", request, run, may_fall_back=not has_ids)

    async def rerank(self, call: PoolingCall, request: RerankRequest) -> Pooled[Ranking]:
        async def run(backend: Backend, job: PoolingJob, begin: Begin) -> tuple[Ranking, Work]:
            await begin()
            ranking = await backend.rerank(request, job)
            return ranking, Work(len(request.documents), ranking.tokens)

        return await self._serve(call, "rerank", request, run, may_fall_back=True)

    async def _serve(
        self,
        call: PoolingCall,
        task: Task,
        request: EmbedRequest | RerankRequest,
        run: Run[Result],
        *,
        may_fall_back: bool,
    ) -> Pooled[Result]:
        with self._catalog.hold(call.tenant, call.model, task) as backends:
            current_trace().model = backends[0].name
            self._accounts.require_tokens_left(call.tenant)
            guess = await offload(request.guess_prompt_tokens)
            await self._erasures.catch_up()
            async with self._limiter.charge(call.tenant, request) as charge:
                route = Route(backends if may_fall_back else backends[:1], self._metrics)
                for backend in route:
                    with route:
                        async with backend.use():
                            scope = keys.scope(call.tenant, backend)
                            job = PoolingJob(scope, call.policy, route.has_next)
                            result, work = await self._billed(call, backend, guess, run, job)
                        break
                charge.settle(work.tokens)
        self._measure(backend.name, work, call.arrived)
        return Pooled(backend.name, result, work, charge.allowances)

    async def _billed(
        self, call: PoolingCall, backend: Backend, guess: int, run: Run[Result], job: PoolingJob
    ) -> tuple[Result, Work]:
        payer = Payer(call.tenant, call.key, call.user, self._erasures.mark)
        with self._accounts.bill(payer, backend.entry, lambda: Usage(4 * guess)) as bill:

            async def begin() -> None:
                await bill.reserve("spend")
                bill.read = lambda: (Usage(guess), Usage())

            await bill.reserve("tokens")
            try:
                result, work = await run(backend, job, begin)
            except asyncio.CancelledError:  # its client has left, and owes if the work had begun
                bill.settle(bill.read() if bill.read else None)
                raise
            bill.settle((Usage(work.tokens), Usage(work.cached_tokens)))
        return result, work

    async def _embed(
        self, request: EmbedRequest, backend: Backend, job: PoolingJob, begin: Begin
    ) -> tuple[list[Vector], Work]:
        """A text that comes twice is computed once."""
        names = await offload(_names, backend.deciding_options(request))
        reads = job.policy.read and self._vectors.is_on
        found: dict[str, Embedding] = {}
        if reads:
            found = {name: each for name in names if (each := self._vectors.get(job.scope, name))}
        missing = {name: at for at, name in reversed(list(enumerate(names))) if name not in found}
        computed: dict[str, Embedding] = {}
        if places := sorted(missing.values()):
            erasures = self._vectors.erasures
            await begin()
            embeddings = await backend.embed(request, places, job)
            if any(len(each.vector) != len(embeddings[0].vector) for each in found.values()):
                self._vectors.forget(job.scope)  # its upstream now serves another model
                return await self._embed(request, backend, job, begin)
            computed = dict(zip([names[at] for at in places], embeddings, strict=True))
            if job.policy.write and self._vectors.is_on and self._vectors.erasures == erasures:
                self._vectors.put(job.scope, computed)

        results = [found.get(name) or computed[name] for name in names]
        tokens = sum(each.tokens for each in results)
        work = Work(
            texts=len(names),
            tokens=tokens,
            cached_texts=len(names) - len(computed),
            cached_tokens=tokens - sum(each.tokens for each in computed.values()),
            cache=("miss" if computed else "hit") if reads else "bypass",
        )
        return [each.vector for each in results], work

    def _measure(self, model: str, work: Work, arrived: float) -> None:
        metrics = self._metrics
        metrics.pooling_latency.labels(model).observe(time.perf_counter() - arrived)
        metrics.pooled_texts.labels(model, "computed").inc(work.texts - work.cached_texts)
        metrics.pooled_texts.labels(model, "cache").inc(work.cached_texts)
        metrics.prompt_tokens.labels(model, "computed").inc(work.tokens - work.cached_tokens)
        metrics.prompt_tokens.labels(model, "response").inc(work.cached_tokens)
        current_trace().facts |= {
            "cache": work.cache,
            "texts": work.texts,
            "prompt_tokens": work.tokens,
            "cached_tokens": work.cached_tokens,
        }


def _names(request: EmbedRequest) -> list[str]:
    """Of each input's vector."""
    options = digest(replace(request, inputs=[]))
    return [digest(options, each) for each in request.inputs]
