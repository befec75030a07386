"""A request's way through one model: recall its history, look in the cache, fit, admit, submit."""

import asyncio
import contextlib
import time
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.gateway.cache import keys as scopes
from briskgate.gateway.cache.responses import ResponseCache, cache_key
from briskgate.gateway.generation import Generation
from briskgate.gateway.history.turn import Turn
from briskgate.gateway.meter import CacheResult, Meter, count_generation
from briskgate.gateway.models.backend import Backend, Order, Prefill
from briskgate.gateway.models.catalog import Catalog
from briskgate.gateway.models.local.backend import LocalBackend
from briskgate.gateway.models.local.slot import Served
from briskgate.gateway.output.stopping.deadline import due_time, too_late
from briskgate.gateway.prompt.fitting import over_budget
from briskgate.gateway.prompt.structure.checker import SchemaChecker
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import CachePolicy, Request
from briskgate.settings.early_stop import EarlyStop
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

    @property
    def skipped_turns(self) -> int:
        return self.turn.skipped_turns if self.turn else 0


class Answerer:
    def __init__(self, catalog: Catalog, cache: ResponseCache | None, metrics: Metrics) -> None:
        self._catalog, self._cache, self._metrics = catalog, cache, metrics
        self._checker = SchemaChecker()

    async def open(self, served: Served | Backend, call: Call) -> Reply:
        call = call._replace(request=_with_default_rules(call.request, served.entry.early_stop))
        if not (deadline_ms := call.request.early_stop.get("deadline_ms")):
            return await self._open(served, call, None)
        due = due_time(call.arrived, deadline_ms)
        try:
            async with asyncio.timeout(due - time.perf_counter()):
                return await self._open(served, call, due)
        except TimeoutError:
            raise too_late() from None

    async def prefill(self, served: Served | Backend, call: Call) -> Prefill:
        with contextlib.ExitStack() as held:
            backend = await self._hold(served, held)
            request = await _whole_request(backend, call)
            done = await backend.prefill(request, scopes.scope(call.tenant, backend))
        return done._replace(dropped_turns=done.dropped_turns + call.skipped_turns)

    async def close(self) -> None:
        await self._checker.close()

    async def _hold(self, served: Served | Backend, held: contextlib.ExitStack) -> Backend:
        """A local model is loaded if need be, and stays so until `held` is closed."""
        if isinstance(served, Backend):
            return served
        model = await self._catalog.acquire(served)
        held.callback(self._catalog.release, served)
        return LocalBackend(model, served.pool, self._checker)

    async def _open(self, served: Served | Backend, call: Call, due: float | None) -> Reply:
        with contextlib.ExitStack() as held:
            reply = await self._answer(await self._hold(served, held), call, due)
            reply.dropped_turns += call.skipped_turns
            reply.when_ended(held.pop_all().close)
            return reply

    async def _answer(self, model: Backend, call: Call, due: float | None) -> Reply:
        request, scope = await _whole_request(model, call), scopes.scope(call.tenant, model)
        key = cache_key(scope, model, request) if self._cache else None
        readable = self._cache if key and call.policy.read else None

        def reply_from(generation: Generation, result: CacheResult) -> Reply:
            meter = Meter(model.name, result, generation, call.arrived, self._metrics)
            meter.note_prompt(request)
            reply = Reply(model.name, generation, result, meter)
            reply.cache_key = key
            return reply

        if key and readable and (found := await readable.find(key)):
            return reply_from(found, "hit" if found.outcome else "shared")
        order = Order(request, scope, call.policy, due, call.priority, call.may_wait)
        start = await model.prepare(order)
        if key and readable and (found := readable.find_here(key)):  # it began meanwhile
            return reply_from(found, "hit" if found.outcome else "shared")

        generation = start()
        generation.has_deadline = bool(due)
        generation.on_end.append(partial(count_generation, model.name, generation, self._metrics))
        if key and self._cache and call.policy.write:
            self._cache.track(key, generation)
        return reply_from(generation, "miss" if readable else "bypass")


def _with_default_rules(request: Request, defaults: EarlyStop | None) -> Request:
    if not (defaults or request.early_stop):
        return request
    rules = (defaults.rules if defaults else {}) | request.early_stop
    if request.output.is_constrained:  # the others are for prose
        rules = {"deadline_ms": rules.get("deadline_ms")}
    return replace(request, early_stop={k: v for k, v in sorted(rules.items()) if v is not None})


async def _whole_request(model: Backend, call: Call) -> Request:
    request = call.request
    if turn := call.turn:
        budget = model.prompt_budget(request)
        chat = await turn.recall(budget, model.context, may_drop=request.truncate)
        if turn.skipped_turns and not request.truncate:
            raise over_budget(budget)
        request = replace(request, prompts=[replace(chat, tools=request.tools)])
    return model.with_system_prompt(request)
