"""A model that upstreams run."""

import asyncio
import functools
import json
import logging
import math
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from briskgate.chat.messages import Chat, Json
from briskgate.errors import InvalidRequestError, StartupError, queue_full, too_busy
from briskgate.gateway.folding import merge, to_message
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend, Checked, Job, PoolingJob, Preview, Status
from briskgate.gateway.models.remote.attempt import JsonAttempt
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.exchange import Sender
from briskgate.gateway.models.remote.listing import Listing
from briskgate.gateway.models.remote.pooling import PoolingExchange, read_embeddings, read_ranking
from briskgate.gateway.models.remote.provider import Provider, count
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.models.remote.signatures import issued_by, note_issuers
from briskgate.gateway.models.remote.stream_exchange import (
    StreamExchange,
    Terms,
    headers_for,
    outgoing_for,
)
from briskgate.gateway.models.remote.truncation import Fitted, RecentChats
from briskgate.gateway.models.remote.upstream import Upstream, choose
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.models.remote.vector_space import VectorSpace
from briskgate.gateway.models.running import RunningGenerations
from briskgate.gateway.occupancy import Occupancy
from briskgate.gateway.offload import offload
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.pooling import FLOAT_BYTES, Embedding, EmbedRequest, Ranking, RerankRequest
from briskgate.gateway.request import CachePolicy, Need, Request
from briskgate.hashing import digest, package_digest
from briskgate.pool.shares import is_owed_a_share
from briskgate.settings import ModelEntry
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed, current_trace

UNKNOWN_CONTEXT = 2**26  # more tokens than a request and its stored history have bytes
AFFINITY_LENGTH = 256  # of a text prompt
RELAY_CODE = (  # all that decides what an upstream is sent, and what is made of its reply
    *("chat", "gateway/events.py", "gateway/folding.py", "gateway/output"),
    *("gateway/prompt/fitting.py", "gateway/models/remote"),
)
COUNT_SECONDS = 10
BUDGET_PARAM = "early_stop.reasoning_tokens"
log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Encoded(NamedTuple):
    fitted: Fitted
    affinity: str
    prompt_tokens: int  # a guess


class RemoteBackend(Backend[Encoded]):
    """With no tokenizer, lengths are guesses, so only the upstream refuses for length."""

    is_local = False

    def __init__(self, entry: ModelEntry, metrics: Metrics, occupancy: Occupancy) -> None:
        super().__init__(entry)
        self._occupancy = occupancy
        self._upstreams = Upstreams(entry, metrics, self.gauges)
        self._providers = [each.provider for each in self._upstreams.members]
        self._fingerprint_with = functools.lru_cache(1)(self._find_fingerprint)
        self._code = package_digest(*RELAY_CODE)
        self._recent_chats = RecentChats()
        self._vector_space = VectorSpace(self._upstreams.members)
        self._running = RunningGenerations(self.name, metrics, "upstream")
        self._pooling: list[str] = []  # the scope of each request for embeddings or a ranking
        self.gauges.add(metrics.running, self._count_requests, self.name)
        self.gauges.add(metrics.waiting, lambda: 0, self.name)

    @property
    def is_busy(self) -> bool:
        return super().is_busy or self._count_requests() > 0

    async def check(self) -> Checked:
        members = self._upstreams.members
        faults = await asyncio.gather(*(each.health.find_fault() for each in members))
        pairs = zip(members, faults, strict=True)
        if failed := [
            f"a health check of {each.url} got {fault}" for each, fault in pairs if fault
        ]:
            raise StartupError(f"{'; '.join(failed)}.")
        return Checked(f"on {', '.join(each.url for each in members)}, which passed a health check")

    async def start(self) -> None:
        defaults = [
            *self._default_sampling,
            *["chat_template_kwargs"] * bool(self.entry.chat_template_kwargs),
        ]
        for provider in self._providers:
            if names := [name for name in defaults if name not in provider.options]:
                log.warning(
                    "%s does without the default %s, which its API lacks",
                    provider.entry.url,
                    ", ".join(names),
                )
        await self._upstreams.start()

    async def close(self) -> None:
        await self._running.close()
        await self._vector_space.close()
        await self._upstreams.close()

    @property
    def is_ready(self) -> bool:
        return bool(self._upstreams.healthy)

    def status(self) -> Status:
        rows = [
            {
                "model": self.name,
                "place": upstream.place,
                "url": upstream.url,
                "healthy": self._upstreams.is_in_use(upstream),
                "latency_ms": round(upstream.latency * 1e3, 1),
                "streams": upstream.streams,
            }
            for upstream in self._upstreams.members
        ]
        return Status(upstreams=rows)

    @property
    def issuers(self) -> Mapping[str, Sequence[str]]:
        return self._upstreams.issuers

    def refusal(self, request: Request, *, is_fallback: bool) -> InvalidRequestError | None:
        """As a fallback it does without our own budget for reasoning, rather than refuse."""
        if _has_own_budget(request) and not is_fallback:
            return InvalidRequestError(
                f"{self.name} runs on upstreams, whose thoughts cannot be closed from here. Use "
                "reasoning_effort.",
                param=BUDGET_PARAM,
            )
        needs = [_first_unmet(each, request) for each in self._upstreams.members]
        return needs[0].refusal(self.name) if needs[0] and all(needs) else None

    def first_token_seconds(self, job: Job) -> float | None:
        """A timeout that is set is for each upstream, and its exchange keeps that."""
        return None if self.entry.first_token_timeout_ms else super().first_token_seconds(job)

    def with_defaults(self, request: Request) -> Request:
        if (defaults := self.entry.chat_template_kwargs) and (chat := request.chat):
            variables = json.dumps(defaults | json.loads(chat.variables or "{}"))
            request = replace(request, prompts=[replace(chat, variables=variables)])
        return super().with_defaults(request)

    @property
    def stated_context(self) -> int | None:
        stated = (each.listing.context for each in self._upstreams.members)
        return self.entry.max_context or min(filter(None, stated), default=None)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint_with(*(each.listing for each in self._upstreams.members))

    def _find_fingerprint(self, *_listings: Listing) -> str:
        upstreams = sorted(each.fingerprint for each in self._upstreams.members)
        return digest(upstreams, self.entry.max_context, self._code)

    @property
    def context(self) -> int:
        """That of the upstream which takes the most, since a chat can move to it."""
        listed = (each.listing.context or UNKNOWN_CONTEXT for each in self._upstreams.members)
        return self.entry.max_context or max(listed)

    def is_greedy(self, request: Request) -> bool:
        return request.sampling.temperature == 0

    async def encode(self, job: Job) -> Encoded:
        return await offload(self._fit, job)

    def submit(self, job: Job, encoded: Encoded) -> Generation:
        self._check_room(job)
        request = job.request
        generation = Generation(
            request.choices,
            encoded.fitted.dropped_turns,
            prompt_tokens=encoded.prompt_tokens,
            due=job.due,
            may_be_refused=True,
            waits_in="upstream",
        )
        stop = request.stop
        if stop.sequences and all(each.names_stop_sequence for each in self._providers):
            request = replace(request, stop=replace(stop, sequences=[]))
        pipeline = Pipeline(request, generation)
        relaying = asyncio.create_task(self._relay(job, encoded, pipeline))
        patience = self.first_token_seconds(job)
        self._occupy(job.scope, 1)
        self._running.add(job.scope, generation, self._run(job.scope, pipeline, relaying, patience))
        return generation

    async def preview(self, job: Job) -> Preview:
        encoded = await self.encode(job)
        unread = Relay(Pipeline(job.request, Generation(job.request.choices)))
        path, body, dropped, _ = await offload(self._exchange(job, encoded, unread).preview)
        turns = encoded.fitted.dropped_turns
        return Preview(
            self.name, encoded.prompt_tokens, turns, path=path, body=body, dropped_fields=dropped
        )

    async def count_tokens(self, request: Request) -> int | None:
        """By the provider's own route, if it has one and that answers."""
        able = self._able_to_take(request)
        if not (available := [each for each in self._upstreams.available() if each in able]):
            return None
        upstream = choose(available, "")
        provider = upstream.provider
        is_own = issued_by(self.issuers, self.issuers)
        if not (call := provider.counting(await offload(outgoing_for, upstream, request, is_own))):
            return None
        body = {
            name: value for name, value in call[1].items() if name.casefold() not in upstream.drop
        }
        attempt = JsonAttempt(partial(msgspec.json.decode, type=Json), COUNT_SECONDS)
        try:
            encoded = await offload(msgspec.json.encode, body)
            await attempt.run(
                provider, upstream.connection, call[0], encoded, headers_for(upstream, request)
            )
        except AttemptError as failure:
            log.warning("%s did not count a request's tokens: %s", upstream.url, failure)
            return None
        return count(attempt.result, provider.count_field) or None

    async def embed(
        self, request: EmbedRequest, places: list[int], job: PoolingJob
    ) -> list[Embedding]:
        inputs = [request.inputs[place] for place in places]
        eligible = await self._vector_space.upstreams()
        most = min(each.provider.most_inputs for each in eligible)
        embeddings = []
        for start in range(0, len(inputs), most):
            some = inputs[start : start + most]
            read = partial(read_embeddings, some)
            embeddings += await self._pool(
                eligible, "embeddings", request.native, {"input": some}, read, job
            )
        length = len(embeddings[0].vector) // FLOAT_BYTES
        if request.dimensions not in (None, length):
            message = f"The upstream ignores dimensions, and sent vectors of {length} numbers."
            raise InvalidRequestError(message, param="dimensions")
        return embeddings

    async def rerank(self, request: RerankRequest, job: PoolingJob) -> Ranking:
        texts = {"query": request.query, "documents": request.documents}
        read = partial(read_ranking, request)
        return await self._pool(self._upstreams.members, "rerank", request.native, texts, read, job)

    async def _pool(
        self,
        eligible: list[Upstream],
        path: str,
        native: str,
        texts: Json,
        read: Callable[[Provider, bytes], Result],
        job: PoolingJob,
    ) -> Result:
        self._check_room(job)
        affinity = secrets.token_hex(4)  # no upstream has an advantage
        sender = Sender(job.scope, affinity, _onward_headers(job.policy))
        exchange = PoolingExchange(
            self._upstreams, eligible, sender, path, lambda: json.loads(native) | texts, read
        )
        self._pooling.append(job.scope)
        self._occupy(job.scope, 1)
        try:
            with Timed("upstream"):
                return await exchange.result()
        finally:
            self._pooling.remove(job.scope)
            self._occupy(job.scope, -1)

    def _able_to_take(self, request: Request) -> list[Upstream]:
        """The model's own defaults rule none out, since an API that lacks one does without it."""
        members = self._upstreams.members
        if len(self.issuers) == 1:  # `refusal` has asked their one API
            return members
        defaults = {
            k for k, v in self._default_sampling.items() if v == getattr(request.sampling, k)
        }
        if request.chat and request.chat.variables == json.dumps(self.entry.chat_template_kwargs):
            defaults.add("chat_template_kwargs")
        return [each for each in members if not _first_unmet(each, request, defaults)] or members

    def _count_requests(self) -> int:
        return len(self._running) + len(self._pooling)

    def _occupy(self, scope: str, places: int) -> None:
        self._occupancy.add("streams", self.name, places)
        self._occupancy.add("scope's streams", scope, places)

    def _holders(self, scope: str) -> Counter[str]:
        """In all processes. Those whose scopes this one does not know count as one tenant's."""
        known = {scope, *self._running.scopes(), *self._pooling}
        held = Counter({each: self._occupancy.total("scope's streams", each) for each in known})
        held[""] = self._occupancy.total("streams", self.name) - held.total()
        return +held

    def _fit(self, job: Job) -> Encoded:
        request = job.request
        budget = self.prompt_budget(request)
        fitted = self._recent_chats.fit(request, job.scope, budget, is_cap=self._is_capped(budget))
        affinity = job.conversation_id or _affinity(request) if self._upstreams.members[1:] else ""
        return Encoded(fitted, affinity, fitted.sent().guess_prompt_tokens())

    def _is_capped(self, budget: int) -> bool:
        """Whether the settings ask for a limit at which an upstream would not refuse."""
        listed = max(each.listing.context or 0 for each in self._upstreams.members)
        return budget == self.entry.max_prompt_tokens or listed > self.context

    def _check_room(self, job: Job | PoolingJob) -> None:
        if job.has_fallback and not self._upstreams.answering:
            raise self._upstreams.refusal()
        capacity = self.entry.max_streams
        is_full = self._occupancy.total("streams", self.name) >= capacity
        if is_full and not is_owed_a_share(self._holders(job.scope), job.scope, 1, capacity):
            raise queue_full(self.name)
        target_ms = self.entry.latency_target_ms or math.inf
        waits = (each.latency if each.streams else 0 for each in self._upstreams.healthy)
        if min(waits, default=0) * 1000 > target_ms:
            raise too_busy(self.name, target_ms)

    async def _run(
        self, scope: str, pipeline: Pipeline, relaying: asyncio.Task[None], patience: float | None
    ) -> None:
        try:
            await pipeline.wait(patience)
        finally:
            self._occupy(scope, -1)
            if relaying.cancel():  # which closes the upstream's stream, if it is still open
                await asyncio.wait([relaying])

    def _exchange(self, job: Job, encoded: Encoded, relay: Relay) -> StreamExchange:
        request = job.request
        entry = self.entry
        members = self._upstreams.members
        headers = _onward_headers(job.policy)
        sender = Sender(job.scope, encoded.affinity, headers, job.epoch, job.has_fallback)
        is_fallback = job.requested is not None
        timeout_ms = entry.first_token_timeout_ms
        terms = Terms(
            is_own=issued_by(self.issuers, (job.requested or self).issuers),
            has_other_issuers=bool(members[1:] or entry.fallback or is_fallback),
            first_token_seconds=timeout_ms and timeout_ms / 1000,
            dropped_fields=[BUDGET_PARAM] if is_fallback and _has_own_budget(request) else [],
        )
        eligible = self._able_to_take(request)
        return StreamExchange(self._upstreams, eligible, sender, terms, encoded.fitted, relay)

    async def _relay(self, job: Job, encoded: Encoded, pipeline: Pipeline) -> None:
        relay = Relay(pipeline)
        exchange = self._exchange(job, encoded, relay)
        budget = self.prompt_budget(job.request)
        try:
            await exchange.run()
            await offload(self._recent_chats.note, exchange.fitted, job.scope, budget, relay.stated)
            relay.finish()
            if relay.has_signatures:
                for choice in merge(pipeline.generation.deltas):
                    note_issuers(to_message(choice.pieces))
        except Exception as error:
            pipeline.fail(error)


def _has_own_budget(request: Request) -> bool:
    return type(request.stop.reasoning_tokens) is int  # and not False


def _first_unmet(
    upstream: Upstream, request: Request, optional: Set[str] = frozenset()
) -> Need | None:
    """A field that the upstream's `drop` names is one that its operator does without."""
    for need in upstream.provider.unmet(request):
        if need.param not in optional and need.param.casefold() not in upstream.drop:
            return need
    return None


def _affinity(request: Request) -> str:
    """What every turn of a conversation starts with, and so finds in an upstream's prefix cache."""
    prompt = request.prompts[0]
    if not isinstance(prompt, Chat):
        return digest(prompt[:AFFINITY_LENGTH])
    question = next((each for each in prompt.messages if each.role == "user"), None)
    return digest([each.content for each in prompt.system], question and question.content)


def _onward_headers(policy: CachePolicy) -> dict[str, str]:
    """The upstream may have a cache of its own, which must follow the client's wish too."""
    headers = dict(current_trace().onward_headers)
    directives = {"no-cache": not policy.read, "no-store": not policy.write}
    if control := ", ".join(name for name, is_set in directives.items() if is_set):
        headers["Cache-Control"] = control
    return headers
