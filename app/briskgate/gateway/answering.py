"""A request's way through one model: recall its history, look in the cache, fit, admit, submit."""

import asyncio
import contextlib
import time
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.early_stop import EarlyStop
from briskgate.gateway import scopes
from briskgate.gateway.cache import ResponseCache, cache_key
from briskgate.gateway.catalog import Catalog
from briskgate.gateway.choice import Choice, Shared
from briskgate.gateway.fitting import over_budget
from briskgate.gateway.generation import Generation
from briskgate.gateway.history.turn import Turn
from briskgate.gateway.jobs import reply_jobs
from briskgate.gateway.model import Model
from briskgate.gateway.reply import CacheResult, Reply
from briskgate.gateway.request import CachePolicy, Chat, Request
from briskgate.gateway.served import Served
from briskgate.gateway.stopping.deadline import due_time, too_late
from briskgate.gateway.stopping.regex import TimeBudget
from briskgate.gateway.structure.checker import SchemaChecker
from briskgate.pool.dispatch import Dispatcher
from briskgate.telemetry.metrics import Metrics


class Call(NamedTuple):
    tenant: str
    model: str | None
    request: Request
    policy: CachePolicy
    arrived: float
    priority: int = 0
    turn: Turn | None = None  # if set, it has the chat's messages
    may_wait: bool = True  # for a worker that is being replaced


class Answerer:
    def __init__(self, catalog: Catalog, cache: ResponseCache | None, metrics: Metrics) -> None:
        self._catalog, self._cache, self._metrics = catalog, cache, metrics
        self._checker = SchemaChecker()

    async def open(self, served: Served, call: Call) -> Reply:
        call = call._replace(request=_with_default_rules(call.request, served.entry.early_stop))
        if not (deadline_ms := call.request.early_stop.get("deadline_ms")):
            return await self._open(served, call, None)
        due = due_time(call.arrived, deadline_ms)
        try:
            async with asyncio.timeout(due - time.perf_counter()):
                return await self._open(served, call, due)
        except TimeoutError:
            raise too_late() from None

    async def close(self) -> None:
        await self._checker.close()

    async def _open(self, served: Served, call: Call, due: float | None) -> Reply:
        model = await self._catalog.acquire(served)
        with contextlib.ExitStack() as held:
            held.callback(self._catalog.release, served)
            reply = await self._answer(model, served.pool.dispatcher, call, due)
            reply.dropped_turns += call.turn.skipped_turns if call.turn else 0
            reply.when_ended(held.pop_all().close)
            return reply

    async def _answer(
        self, model: Model, dispatcher: Dispatcher, call: Call, due: float | None
    ) -> Reply:
        request, scope = await whole_request(model, call), scopes.scope(call.tenant, model)
        sampling, choices = model.sampling(request), len(request.prompts) * request.n
        key = cache_key(scope, model, request, sampling) if self._cache else None
        readable = self._cache if key and call.policy.read else None

        def reply_from(generation: Generation, result: CacheResult) -> Reply:
            reply = Reply(model.name, generation, result, call.arrived, self._metrics)
            reply.cache_key = key
            return reply

        if key and readable and (found := await readable.find(key)):
            return reply_from(found, "hit" if found.outcome else "shared")
        dispatcher.check_room(
            scope, choices, may_wait=call.may_wait
        )  # before the cost of tokenizing
        prompts = await model.encode(request)
        if structure := model.structure(request):
            await self._checker.check(structure.schemas)
        if key and readable and (found := readable.find_here(key)):  # it began meanwhile
            return reply_from(found, "hit" if found.outcome else "shared")

        ids, grammar = [prompt.ids for prompt in prompts], structure.grammar if structure else None
        jobs = reply_jobs(model, scope, request, sampling, ids, grammar, due, call.priority)
        dispatcher.check_room(scope, choices, may_wait=call.may_wait)
        if target_ms := model.entry.latency_target_ms:
            dispatcher.check_latency(jobs[0], target_ms / 1000)
        generation = Generation(choices, prompts[0].dropped_turns)
        generation.has_deadline, generation.may_be_refused = bool(due), bool(due or grammar)
        generation.on_end.append(partial(self._count, model.name, generation))
        if isinstance(request.prompts[0], Chat):
            request = replace(request, stop=request.stop + model.template.stops)
        shared = Shared(request, generation, model.tokenizer.pieces, structure, due, TimeBudget())
        for index, job in enumerate(jobs):
            choice = Choice(index, job, prompts[index // request.n], shared)
            choice.cancel = dispatcher.submit(job, choice)
            generation.on_end.append(choice.cancel)
        if key and self._cache and call.policy.write:
            self._cache.track(key, generation)
        return reply_from(generation, "miss" if readable else "bypass")

    def _count(self, model: str, generation: Generation) -> None:
        self._metrics.prompt_tokens.labels(model).inc(generation.usage.prompt_tokens)
        self._metrics.cached_tokens.labels(model).inc(generation.usage.cached_tokens)
        self._metrics.generation_tokens.labels(model).inc(generation.usage.completion_tokens)


def _with_default_rules(request: Request, defaults: EarlyStop | None) -> Request:
    if not (defaults or request.early_stop):
        return request
    rules = (defaults.rules if defaults else {}) | request.early_stop
    if request.output.is_constrained:  # the others are for prose
        rules = {"deadline_ms": rules.get("deadline_ms")}
    return replace(request, early_stop={k: v for k, v in sorted(rules.items()) if v is not None})


async def whole_request(model: Model, call: Call) -> Request:
    request = call.request
    if turn := call.turn:
        budget = model.prompt_budget(request)
        chat = await turn.recall(budget, model.facts.context, may_drop=request.truncate)
        if turn.skipped_turns and not request.truncate:
            raise over_budget(budget)
        request = replace(request, prompts=[replace(chat, tools=request.tools)])
    return model.with_system_prompt(request)
