"""A model that this gateway's own workers run."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend, Order, Prefill
from briskgate.gateway.models.local.decoding import Choice, Shared
from briskgate.gateway.models.local.model import Model
from briskgate.gateway.models.local.sequences import prefill_job, reply_jobs
from briskgate.gateway.output.stopping.regex import TimeBudget
from briskgate.gateway.prompt.structure.checker import SchemaChecker
from briskgate.gateway.request import Chat, Request
from briskgate.pool.pool import Pool
from briskgate.telemetry.trace import Timed

PREFILL_SECONDS = 30  # by then its user has long stopped typing


class LocalBackend(Backend):
    def __init__(self, model: Model, pool: Pool, checker: SchemaChecker) -> None:
        super().__init__(model.entry, model.fingerprint, model.facts.context)
        self._model, self._pool, self._checker = model, pool, checker

    @property
    def date(self) -> str | None:
        return self._model.template.date

    def is_greedy(self, request: Request) -> bool:
        return self._model.sampling(request).is_greedy

    async def prepare(self, order: Order) -> Callable[[], Generation]:
        model, dispatcher, request = self._model, self._pool.dispatcher, order.request
        choices = len(request.prompts) * request.n
        dispatcher.check_room(order.scope, choices, may_wait=order.may_wait)  # before tokenizing
        with Timed("tokenize"):
            prompts = await model.encode(request, self.prompt_budget(request))
            prediction = await model.encode_prediction(request)
            if structure := model.structure(request):
                await self._checker.check(structure.schemas)
        grammar = structure.grammar if structure else None
        jobs = reply_jobs(model, order, [prompt.ids for prompt in prompts], grammar, prediction)
        if isinstance(request.prompts[0], Chat):
            request = replace(request, stop=request.stop + model.template.stops)

        def start() -> Generation:
            dispatcher.check_room(order.scope, choices, may_wait=order.may_wait)
            if target_ms := self.entry.latency_target_ms:
                dispatcher.check_latency(jobs[0], target_ms / 1000)
            generation = Generation(choices, prompts[0].dropped_turns)
            generation.may_be_refused = bool(order.due or grammar)
            pieces = model.tokenizer.pieces
            shared = Shared(request, generation, pieces, structure, order.due, TimeBudget())
            for index, job in enumerate(jobs):
                choice = Choice(index, job, prompts[index // request.n], shared)
                choice.cancel = dispatcher.submit(job, choice)
                generation.on_end.append(choice.cancel)
            return generation

        return start

    async def prefill(self, request: Request, scope: str) -> Prefill:
        """Compute a prompt while its worker has nothing else to do."""
        (prompt,), token = await self._model.encode(request, self.prompt_budget(request)), None
        if self._model.facts.batching:
            job = prefill_job(self._model, scope, prompt.ids)
            with contextlib.suppress(TimeoutError):
                token = await asyncio.wait_for(self._pool.prefill(job), PREFILL_SECONDS)
        cached = token.cached_tokens if token else 0
        return Prefill(self.name, token is not None, len(prompt.ids), cached, prompt.dropped_turns)
