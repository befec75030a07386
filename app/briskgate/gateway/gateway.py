"""A request's way through: look in the cache, encode, admit, submit."""

import itertools
import secrets
from contextlib import ExitStack
from functools import partial

import msgspec

from briskgate.errors import InvalidRequestError
from briskgate.gateway.cache import ResponseCache
from briskgate.gateway.catalog import Catalog
from briskgate.gateway.choice import Choice
from briskgate.gateway.model import Model
from briskgate.gateway.reply import CacheResult, Reply
from briskgate.gateway.request import CachePolicy, Chat, Request
from briskgate.hashing import digest
from briskgate.pool.pool import Pool
from briskgate.protocol import Generate, Sampling
from briskgate.telemetry.metrics import Metrics

MAX_REPLY_ENTRIES = 4_000_000  # tokens and their alternatives, over all choices


class Gateway:
    def __init__(self, catalog: Catalog, cache: ResponseCache | None, metrics: Metrics) -> None:
        self.catalog, self.cache, self.metrics = catalog, cache, metrics
        self._job_ids = itertools.count()

    async def start(self) -> None:
        if self.cache:
            await self.cache.get("probe")  # connects, and warns now if the store is down
        await self.catalog.start()

    async def open(
        self, name: str | None, request: Request, policy: CachePolicy, arrived: float
    ) -> Reply:
        """Raises RequestError for all that can be refused before the first event."""
        served = self.catalog.resolve(name)
        model = await self.catalog.acquire(served)
        with ExitStack() as held:
            held.callback(self.catalog.release, served)
            reply = await self._answer(model, served.pool, request, policy, arrived)
            if not reply.outcome:
                reply.on_end.append(held.pop_all().close)
            return reply

    async def _answer(
        self, model: Model, pool: Pool, request: Request, policy: CachePolicy, arrived: float
    ) -> Reply:
        sampling, choices = model.sampling(request), len(request.prompts) * request.n
        cache = self.cache if sampling.is_greedy or request.seed is not None else None
        key = digest(model.fingerprint, model.template.date, request) if cache else ""

        if cache and policy.read and (found := await cache.get(key)):
            reply = Reply(model.name, choices, "hit", arrived, self.metrics)
            reply.usage = found.usage
            for delta in found.choices:
                reply.push(delta)
            return reply

        pool.check_room(choices)  # before the cost of tokenizing, and again after its await
        prompts = await model.encode(request)
        jobs = self._jobs(model, request, sampling, [prompt.ids for prompt in prompts])
        pool.check_room(choices)
        result: CacheResult = "miss" if cache and policy.read else "bypass"
        reply = Reply(model.name, choices, result, arrived, self.metrics)
        reply.on_end.append(partial(self._settle, reply, cache if policy.write else None, key))
        if isinstance(request.prompts[0], Chat):
            request = msgspec.structs.replace(request, stop=request.stop + model.template.stops)
        for index, job in enumerate(jobs):
            choice = Choice(
                index, request, job, prompts[index // request.n], model.tokenizer.pieces, reply
            )
            choice.cancel = pool.submit(job, choice)
            reply.on_end.append(choice.cancel)
        return reply

    def _jobs(
        self, model: Model, request: Request, sampling: Sampling, prompts: list[list[int]]
    ) -> list[Generate]:
        context = model.facts.context
        jobs = [
            Generate(
                id=next(self._job_ids),
                prompt=prompt,
                max_tokens=min(request.max_tokens or context, context - len(prompt)),
                end_tokens=model.end_tokens,
                seed=_choice_seed(request.seed, choice),
                sampling=sampling,
            )
            for prompt in prompts
            for choice in range(request.n)
        ]
        entries = sum(job.max_tokens for job in jobs) * (1 + (sampling.logprobs or 0))
        if entries > MAX_REPLY_ENTRIES:
            raise InvalidRequestError(
                f"This reply could hold {entries:,} tokens and logprobs, and the limit is "
                f"{MAX_REPLY_ENTRIES:,}. Lower max_tokens or n.",
                param="max_tokens",
            )
        return jobs

    def _settle(self, reply: Reply, cache: ResponseCache | None, key: str) -> None:
        self.metrics.prompt_tokens.labels(reply.model).inc(reply.usage.prompt_tokens)
        self.metrics.cached_tokens.labels(reply.model).inc(reply.usage.cached_tokens)
        self.metrics.generation_tokens.labels(reply.model).inc(reply.usage.completion_tokens)
        if cache and reply.outcome == "completed":
            cache.put(key, reply.completion())


def _choice_seed(seed: int | None, choice: int) -> int:
    return secrets.randbits(64) if seed is None else int(digest(seed, choice)[:16], 16)
