"""A request's way through: recall its history, look in the cache, fit, admit, submit."""

import asyncio
import contextlib
import time
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.early_stop import EarlyStop
from briskgate.errors import UnavailableError
from briskgate.gateway import scopes
from briskgate.gateway.cache import ResponseCache, cache_key
from briskgate.gateway.catalog import Catalog
from briskgate.gateway.choice import Choice, Shared
from briskgate.gateway.fitting import over_budget
from briskgate.gateway.generation import Generation
from briskgate.gateway.history.threads import Threads
from briskgate.gateway.history.turn import Turn
from briskgate.gateway.jobs import prefill_job, reply_jobs
from briskgate.gateway.model import Model
from briskgate.gateway.reply import CacheResult, Reply
from briskgate.gateway.request import CachePolicy, Chat, Request
from briskgate.gateway.served import Served
from briskgate.gateway.stopping.deadline import due_time, too_late
from briskgate.gateway.structure.checker import SchemaChecker
from briskgate.pool.pool import Pool
from briskgate.store.contracts import StoreError
from briskgate.store.stores import Stores
from briskgate.telemetry.metrics import Metrics

PREFILL_SECONDS = 30  # by then its user has long stopped typing


class Call(NamedTuple):
    tenant: str
    model: str | None
    request: Request
    policy: CachePolicy
    arrived: float
    turn: Turn | None = None  # if set, it has the chat's messages


class Prefill(NamedTuple):
    model: str
    is_complete: bool
    prompt_tokens: int
    cached_tokens: int
    dropped_turns: int


class Gateway:
    def __init__(self, catalog: Catalog, stores: Stores, metrics: Metrics) -> None:
        self.catalog, self.stores, self.metrics = catalog, stores, metrics
        self.cache = ResponseCache(stores.responses, metrics) if stores.responses else None
        self._checker = SchemaChecker()
        self.threads = Threads(stores.archive, self.cache, metrics)

    async def start(self) -> None:
        await self.stores.start()
        if self.cache:
            await self.cache.find("probe")  # connects, so that the first request need not
        await self.catalog.start()

    async def close(self) -> None:
        """After the catalog, once no request is left."""
        await self._checker.close()
        if self.cache:
            await self.cache.close()
        await self.stores.close()

    async def open(self, call: Call) -> Reply:
        """Raises RequestError for all that can be refused before the first event."""
        served = self.catalog.resolve(call.model)
        call = call._replace(request=_with_default_rules(call.request, served.entry.early_stop))
        if not (deadline_ms := call.request.early_stop.get("deadline_ms")):
            return await self._open(served, call, None)
        due = due_time(call.arrived, deadline_ms)
        try:
            async with asyncio.timeout(due - time.perf_counter()):
                return await self._open(served, call, due)
        except TimeoutError:
            raise too_late() from None

    async def prefill(self, call: Call) -> Prefill:
        """Compute a prompt while its worker has nothing else to do."""
        served = self.catalog.resolve(call.model)
        model, token = await self.catalog.acquire(served), None
        try:
            (prompt,) = await model.encode(await _whole_request(model, call))
            if model.facts.batching:
                job = prefill_job(model, scopes.scope(call.tenant, model), prompt.ids)
                with contextlib.suppress(TimeoutError):
                    token = await asyncio.wait_for(served.pool.prefill(job), PREFILL_SECONDS)
        finally:
            self.catalog.release(served)
        dropped = prompt.dropped_turns + (call.turn.skipped_turns if call.turn else 0)
        cached = token.cached_tokens if token else 0
        return Prefill(model.name, token is not None, len(prompt.ids), cached, dropped)

    async def purge(self, tenant: str | None, model: str | None) -> tuple[int, int]:
        """Returns how many replies and KV blocks went. None is any tenant, or any model."""
        pattern = scopes.pattern(tenant, self.catalog.resolve(model).name if model else None)
        try:
            replies = await self.cache.purge(pattern) if self.cache else 0
            return replies, await self.stores.context.purge(pattern) if self.stores.context else 0
        except StoreError as error:
            raise UnavailableError(
                "The cache's store is out of reach.", code="store_unavailable"
            ) from error

    async def _open(self, served: Served, call: Call, due: float | None) -> Reply:
        model = await self.catalog.acquire(served)
        with contextlib.ExitStack() as held:
            held.callback(self.catalog.release, served)
            reply = await self._answer(model, served.pool, call, due)
            reply.dropped_turns += call.turn.skipped_turns if call.turn else 0
            if not reply.outcome:
                reply.on_end.append(held.pop_all().close)
            return reply

    async def _answer(self, model: Model, pool: Pool, call: Call, due: float | None) -> Reply:
        request, scope = await _whole_request(model, call), scopes.scope(call.tenant, model)
        sampling, choices = model.sampling(request), len(request.prompts) * request.n
        key = cache_key(scope, model, request, sampling) if self.cache else None
        readable = self.cache if key and call.policy.read else None

        def reply_from(generation: Generation, result: CacheResult) -> Reply:
            reply = Reply(model.name, generation, result, call.arrived, self.metrics)
            reply.cache_key = key
            return reply

        if key and readable and (found := await readable.find(key)):
            return reply_from(found, "hit" if found.outcome else "shared")
        pool.check_room(choices)  # before the cost of tokenizing, and again after its await
        prompts = await model.encode(request)
        if structure := model.structure(request):
            await self._checker.check(structure.schemas)
        if key and readable and (found := readable.find_here(key)):  # it began meanwhile
            return reply_from(found, "hit" if found.outcome else "shared")

        ids, grammar = [prompt.ids for prompt in prompts], structure.grammar if structure else None
        jobs = reply_jobs(model, scope, request, sampling, ids, grammar, due)
        pool.check_room(choices)
        generation = Generation(choices, prompts[0].dropped_turns)
        generation.has_deadline, generation.may_be_refused = bool(due), bool(due or grammar)
        generation.on_end.append(partial(self._count, model.name, generation))
        if isinstance(request.prompts[0], Chat):
            request = replace(request, stop=request.stop + model.template.stops)
        shared = Shared(request, generation, model.tokenizer.pieces, structure, due)
        for index, job in enumerate(jobs):
            choice = Choice(index, job, prompts[index // request.n], shared)
            choice.cancel = pool.submit(job, choice)
            generation.on_end.append(choice.cancel)
        if key and self.cache and call.policy.write:
            self.cache.track(key, generation)
        return reply_from(generation, "miss" if readable else "bypass")

    def _count(self, model: str, generation: Generation) -> None:
        self.metrics.prompt_tokens.labels(model).inc(generation.usage.prompt_tokens)
        self.metrics.cached_tokens.labels(model).inc(generation.usage.cached_tokens)
        self.metrics.generation_tokens.labels(model).inc(generation.usage.completion_tokens)


def _with_default_rules(request: Request, defaults: EarlyStop | None) -> Request:
    if not (defaults or request.early_stop):
        return request
    rules = (defaults.rules if defaults else {}) | request.early_stop
    if request.output.is_constrained:  # the others are for prose
        rules = {"deadline_ms": rules.get("deadline_ms")}
    return replace(request, early_stop={k: v for k, v in sorted(rules.items()) if v is not None})


async def _whole_request(model: Model, call: Call) -> Request:
    request = call.request
    if turn := call.turn:
        budget = model.prompt_budget(request)
        chat = await turn.recall(budget, model.facts.context, may_drop=request.truncate)
        if turn.skipped_turns and not request.truncate:
            raise over_budget(budget)
        request = replace(request, prompts=[replace(chat, tools=request.tools)])
    return model.with_system_prompt(request)
