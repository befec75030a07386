"""What the API can ask for. A request is counted against its limits, and given to a model."""

from briskgate.errors import RequestError, UnavailableError
from briskgate.gateway.answering import Answerer, Call
from briskgate.gateway.cache import keys as scopes
from briskgate.gateway.cache.reply_indexes import ReplyIndexes
from briskgate.gateway.cache.responses import ResponseCache
from briskgate.gateway.history.store import Threads
from briskgate.gateway.limits import Limiter
from briskgate.gateway.models.backend import Backend, Prefill
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.models.local.slot import Served
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import guess_tokens
from briskgate.store.contracts import StoreError
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed, current_trace

REASONS_TO_FALL_BACK = {
    *("no_worker", "load_failed", "model_loading", "no_upstream"),
    *("queue_full", "latency_target", "upstream_busy"),
}


class Gateway:
    def __init__(
        self, catalog: Catalog, stores: Stores, limiter: Limiter, metrics: Metrics
    ) -> None:
        self.catalog, self.stores, self.metrics = catalog, stores, metrics
        self.cache = ResponseCache(stores.responses, metrics) if stores.responses else None
        self._limiter, self._answerer = limiter, Answerer(catalog, self.cache, metrics)
        self._indexes = ReplyIndexes(catalog, stores, metrics)
        self.threads = Threads(stores.archive, self.cache, self._indexes.erase, metrics)

    async def start(self) -> None:
        await self.stores.start()
        self._indexes.start()
        if self.cache:
            await self.cache.find("probe")  # connects, so that the first request need not
        await self.catalog.start()

    async def close(self) -> None:
        """After the catalog, once no request is left."""
        await self._answerer.close()
        await self._limiter.close()
        if self.cache:
            await self.cache.close()
        await self.stores.close()

    async def open(self, call: Call) -> Reply:
        """Raises RequestError for all that can be refused before the first event."""
        served = self.catalog.resolve(call.model)
        current_trace().model = served.name
        if not self._limiter.applies_to(call.tenant):
            return await self._open_or_fall_back(served, call)

        guess = sum(map(guess_tokens, call.request.prompts))
        with Timed("store"):
            allowances = await self._limiter.admit(call.tenant, guess)
        try:
            reply = await self._open_or_fall_back(served, call)
        except BaseException:
            self._limiter.settle(call.tenant, -guess)
            raise

        def settle() -> None:
            used = reply.usage.prompt_tokens + reply.usage.completion_tokens
            self._limiter.settle(call.tenant, used - guess)

        reply.allowances = allowances
        reply.when_ended(settle)
        return reply

    async def prefill(self, call: Call) -> Prefill:
        return await self._answerer.prefill(self.catalog.resolve(call.model), call)

    async def purge(self, tenant: str | None, model: str | None) -> tuple[int, int]:
        """Returns how many replies and KV blocks went. None is any tenant, or any model."""
        name = self.catalog.resolve(model).name if model else None
        pattern = scopes.pattern(tenant, name)
        try:
            replies = await self.cache.purge(pattern) if self.cache else 0
            return replies, await self.stores.context.purge(pattern) if self.stores.context else 0
        except StoreError as error:
            raise UnavailableError(
                "The cache's store is out of reach.", code="store_unavailable"
            ) from error
        finally:
            await self._indexes.erase(tenant, name)

    async def _open_or_fall_back(self, served: Served | Backend, call: Call) -> Reply:
        # Token ids mean something else to another model.
        has_ids = call.request.sampling.get("logit_bias") or list in map(type, call.request.prompts)
        if has_ids or not (fallback := self.catalog.fallback_of(served)):
            return await self._answerer.open(served, call)
        try:
            reply = await self._answerer.open(served, call._replace(may_wait=False))
            await reply.accepted()
            return reply
        except RequestError as error:
            if error.code not in REASONS_TO_FALL_BACK:
                raise
        self.metrics.fallbacks.labels(served.name).inc()
        trace = current_trace()
        trace.model, trace.facts["fallback_from"] = fallback.name, served.name
        return await self._answerer.open(fallback, call)
