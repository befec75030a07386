"""A model that upstreams run."""

import asyncio
import json
import math
import secrets
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from briskgate.chat.messages import Chat
from briskgate.chat.writing import Json
from briskgate.errors import InvalidRequestError, StartupError, queue_full, too_busy
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend, Checked, Job, PoolingJob, Status
from briskgate.gateway.models.remote.exchange import Sender
from briskgate.gateway.models.remote.pooling import PoolingExchange, read_embeddings, read_ranking
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.models.remote.stream_exchange import StreamExchange
from briskgate.gateway.models.remote.truncation import Fitted, RecentChats
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.models.remote.vector_space import VectorSpace
from briskgate.gateway.models.running import RunningGenerations
from briskgate.gateway.offload import offload
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.pooling import FLOAT_BYTES, Embedding, EmbedRequest, Ranking, RerankRequest
from briskgate.gateway.prompt.thoughts import BUDGETS, effort_covering
from briskgate.gateway.request import CachePolicy, Request
from briskgate.hashing import digest, package_digest
from briskgate.pool.shares import is_owed_a_share
from briskgate.settings import ModelEntry
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed, current_trace

UNKNOWN_CONTEXT = 2**26  # more tokens than a request and its stored history have bytes
AFFINITY_LENGTH = 256  # of a text prompt
RELAY_CODE = (  # all that decides what an upstream is sent, and what is made of its reply
    *("chat", "gateway/events.py", "gateway/extras.py", "gateway/output"),
    *("gateway/prompt/fitting.py", "gateway/models/remote"),
)
Result = TypeVar("Result")


class Encoded(NamedTuple):
    fitted: Fitted
    affinity: str
    prompt_tokens: int  # a guess


class RemoteBackend(Backend[Encoded]):
    """With no tokenizer, lengths are guesses, so only the upstream refuses for length."""

    def __init__(self, entry: ModelEntry, metrics: Metrics) -> None:
        super().__init__(entry)
        self._upstreams = Upstreams(entry, metrics, self.gauges)
        self._code = package_digest(*RELAY_CODE)
        self._recent_chats = RecentChats()
        self._vector_space = VectorSpace(self._upstreams.members)
        self._running = RunningGenerations(self.name, metrics)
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
        if failed := [f"a trial of {each.url} got {fault}" for each, fault in pairs if fault]:
            raise StartupError(f"{'; '.join(failed)}.")
        return Checked(f"on {', '.join(each.url for each in members)}, which passed a trial")

    async def start(self) -> None:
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
                "url": upstream.url,
                "healthy": self._upstreams.is_in_use(upstream),
                "latency_ms": round(upstream.latency * 1e3, 1),
                "streams": upstream.streams,
            }
            for upstream in self._upstreams.members
        ]
        return Status(upstreams=rows)

    def with_defaults(self, request: Request) -> Request:
        if type(request.stop.reasoning_tokens) is int:  # and not False
            raise InvalidRequestError(
                f"{self.name} runs on upstreams, whose thoughts cannot be closed from here. Use "
                "reasoning_effort.",
                param="early_stop.reasoning_tokens",
            )
        if (budget := request.reasoning_budget) and not request.reasoning_effort:
            effort = effort_covering(min(budget, BUDGETS["high"]))  # not all take a higher one
            request = replace(request, reasoning_effort=effort)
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
            is_relayed=True,
        )
        own_rules = replace(request.stop, sequences=[])  # the upstream applies those
        pipeline = Pipeline(replace(request, stop=own_rules), generation)
        sender = Sender(job.scope, encoded.affinity, _onward_headers(job.policy), job.epoch)
        relaying = asyncio.create_task(self._relay(sender, encoded.fitted, pipeline))
        self._running.add(job.scope, generation, self._run(pipeline, relaying))
        return generation

    async def embed(
        self, request: EmbedRequest, places: list[int], job: PoolingJob
    ) -> list[Embedding]:
        inputs = [request.inputs[place] for place in places]
        read = partial(read_embeddings, inputs)
        eligible = await self._vector_space.upstreams()
        embeddings = await self._pool(
            eligible, "embeddings", request.written, {"input": inputs}, read, job
        )
        length = len(embeddings[0].vector) // FLOAT_BYTES
        if request.dimensions not in (None, length):
            message = f"The upstream ignores dimensions, and sent vectors of {length} numbers."
            raise InvalidRequestError(message, param="dimensions")
        return embeddings

    async def rerank(self, request: RerankRequest, job: PoolingJob) -> Ranking:
        texts = {"query": request.query, "documents": request.documents}
        read = partial(read_ranking, request)
        return await self._pool(
            self._upstreams.members, "rerank", request.written, texts, read, job
        )

    async def _pool(
        self,
        eligible: list[Upstream],
        path: str,
        written: str,
        texts: Json,
        read: Callable[[bytes], Result],
        job: PoolingJob,
    ) -> Result:
        self._check_room(job)
        affinity = secrets.token_hex(4)  # no upstream has an advantage
        sender = Sender(job.scope, affinity, _onward_headers(job.policy))
        exchange = PoolingExchange(
            self._upstreams, eligible, sender, path, lambda: json.loads(written) | texts, read
        )
        self._pooling.append(job.scope)
        try:
            with Timed("upstream"):
                return await exchange.result()
        finally:
            self._pooling.remove(job.scope)

    def _count_requests(self) -> int:
        return len(self._running) + len(self._pooling)

    def _fit(self, job: Job) -> Encoded:
        request = job.request
        budget = self.prompt_budget(request)
        fitted = self._recent_chats.fit(request, job.scope, budget, is_cap=self._is_capped(budget))
        affinity = _affinity(request) if self._upstreams.members[1:] else ""
        return Encoded(fitted, affinity, fitted.sent().guess_prompt_tokens())

    def _is_capped(self, budget: int) -> bool:
        """Whether the settings ask for a limit at which an upstream would not refuse."""
        listed = max(each.listing.context or 0 for each in self._upstreams.members)
        return budget == self.entry.max_prompt_tokens or listed > self.context

    def _check_room(self, job: Job | PoolingJob) -> None:
        if not (job.may_wait or self._upstreams.answering):
            raise self._upstreams.refusal()
        capacity = self.entry.max_streams
        is_full = self._count_requests() >= capacity
        holders = chain(self._running.scopes(), self._pooling)
        if is_full and not is_owed_a_share(holders, job.scope, 1, capacity):
            raise queue_full(self.name)
        target_ms = self.entry.latency_target_ms or math.inf
        waits = (each.latency if each.streams else 0 for each in self._upstreams.healthy)
        if min(waits, default=0) * 1000 > target_ms:
            raise too_busy(self.name, target_ms)

    async def _run(self, pipeline: Pipeline, relaying: asyncio.Task[None]) -> None:
        try:
            await pipeline.wait()
        finally:
            if relaying.cancel():  # which closes the upstream's stream, if it is still open
                await asyncio.wait([relaying])

    async def _relay(self, sender: Sender, fitted: Fitted, pipeline: Pipeline) -> None:
        relay = Relay(pipeline)
        exchange = StreamExchange(self._upstreams, sender, fitted, relay)
        budget = self.prompt_budget(fitted.request)
        try:
            await exchange.run()
            note = self._recent_chats.note
            await offload(note, exchange.fitted, sender.scope, budget, relay.stated)
            relay.finish()
        except Exception as error:
            pipeline.fail(error)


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
