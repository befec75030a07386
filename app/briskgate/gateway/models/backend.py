"""What the gateway needs from a model, whether our workers run it or upstreams do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, ClassVar, Generic, NamedTuple

from msgspec.structs import replace
from typing_extensions import TypeVar

from briskgate.chat.messages import Message
from briskgate.errors import InvalidRequestError
from briskgate.gateway.generation import Generation
from briskgate.gateway.pooling import Embedding, EmbedRequest, Ranking, RerankRequest
from briskgate.gateway.request import PROSE_RULES, CachePolicy, Request, SamplingOptions, StopRules
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import Sampling, Task
from briskgate.settings import ModelEntry
from briskgate.telemetry.gauges import Gauges

REPLY_ROOM = 1024  # for a reply of no stated length; at most a quarter of the context
FIRST_TOKEN_SECONDS = 50  # by default, after which a fallback takes a request that asks no thought

# These are read afresh for each request, so they can change while a model runs.
LIVE_FIELDS = {
    *("adapters", "aliases", "fallback", "price", "system_prompt", "sampling", "early_stop"),
    *("cache_sampled", "cache_matching", "semantic_threshold", "max_prompt_tokens"),
    *("latency_target_ms", "p95_target_ms", "max_streams", "first_token_timeout_ms"),
}

Encoded = TypeVar("Encoded", default=Any)  # what a backend's `encode` hands to its `submit`


def reply_room(request: Request, context: int) -> int:
    """Room for the reply is made only by dropping history, never by refusing a request."""
    reply = request.max_tokens or min(REPLY_ROOM, context // 4)
    return max(min(reply, context // 2), 1) if request.truncate else 1


class Triaged(NamedTuple):
    """The prompt that triage read, which is empty if there was none."""

    tokens: Sequence[int] = ()
    cached_tokens: int = 0
    restored_tokens: int = 0
    is_apart: bool = False  # then the request has another prompt, and both count


class Job(NamedTuple):
    """A whole request, with its history and defaults, that is to be generated."""

    request: Request
    scope: str  # the tenant and the exact model, within which KV and replies are shared
    policy: CachePolicy = CachePolicy()
    due: float | None = None  # its deadline, by perf_counter
    priority: int = 0
    has_fallback: bool = False  # then it does not wait for a worker that is being replaced
    epoch: int = 0  # KV is shared only within one. Each erasure of a person starts a tenant's next
    conversation_id: str | None = None
    requested: "Backend | None" = None  # the model that was asked for, if this is its fallback
    triaged: Triaged = Triaged()


class PoolingJob(NamedTuple):
    scope: str
    policy: CachePolicy = CachePolicy()
    has_fallback: bool = False


class Prefill(NamedTuple):
    model: str
    is_complete: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    dropped_turns: int = 0


class Preview(NamedTuple):
    """What a model would be given: a prompt on our workers, and a body on an upstream."""

    model: str
    prompt_tokens: int
    dropped_turns: int
    prompt: str | None = None
    path: str | None = None
    body: dict[str, Any] | None = None
    dropped_fields: list[str] | None = None


class Checked(NamedTuple):
    summary: str  # of what it would run on
    memory_bytes: int = 0


class Status(NamedTuple):
    """A model's rows in each list of /status."""

    models: Sequence[dict[str, Any]] = ()
    workers: Sequence[dict[str, Any]] = ()
    upstreams: Sequence[dict[str, Any]] = ()


class Backend(ABC, Generic[Encoded]):
    """One for each model, loaded or not, until a reload removes it or changes how it runs."""

    is_local: ClassVar[bool] = True  # it answers with no trip over a network
    base: "Backend | None" = None  # the model whose workers run it, if it is an adapter

    def __init__(self, entry: ModelEntry) -> None:
        self.name = entry.served_name
        self.gauges = Gauges()
        self.holders = 0  # requests that have chosen it, or may fall back on it
        self.take(entry)

    def can_take(self, entry: ModelEntry) -> bool:
        """Whether it can go on under this entry. If not, a new backend must take its place."""
        fixed = ModelEntry.model_fields.keys() - LIVE_FIELDS
        return all(getattr(entry, name) == getattr(self.entry, name) for name in (*fixed, "lora"))

    def take(self, entry: ModelEntry) -> None:
        self.entry = entry
        self._default_rules = StopRules.of(entry.early_stop)
        self._default_sampling = entry.sampling.model_dump(exclude_none=True)

    @property
    def is_busy(self) -> bool:
        return self.holders > 0

    @abstractmethod
    async def check(self) -> Checked:
        """Tries it without serving it, in place of `start`. Raises StartupError."""

    async def pull(self) -> None:
        """Leaves on disk all that a start needs, in place of `start`. Raises StartupError."""

    @abstractmethod
    async def start(self) -> None:
        """Makes it ready for requests, or raises StartupError."""

    @abstractmethod
    async def close(self) -> None:
        """Fails the generations that are still running. It may be called again."""

    @property
    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def status(self) -> Status: ...

    @property
    def workers(self) -> Sequence[WorkerProcess]:
        return ()

    @property
    def task(self) -> Task | None:
        """None if it is not known, as for most upstreams. Then any is tried."""
        return self.entry.task

    def can(self, task: Task) -> bool:
        return self.task in (None, task)

    @property
    def stated_context(self) -> int | None:
        """For clients, whether it is loaded or not. None if it is not known."""
        return self.entry.max_context

    @property
    def issuers(self) -> Mapping[str, Sequence[str]]:
        """By dialect, the upstreams whose signatures it can be sent."""
        return {}

    def refusal(self, request: Request, *, is_fallback: bool) -> InvalidRequestError | None:
        """If the request's own fields show that it cannot take it."""
        return None

    def first_token_seconds(self, job: Job) -> float | None:
        """How long the job may wait here before it goes on to a fallback. A request that asks for
        reasoning may wait by default for as long as its model may be silent."""
        if not job.has_fallback:
            return None
        if timeout_ms := self.entry.first_token_timeout_ms:
            return timeout_ms / 1000
        return self.entry.step_timeout if job.request.asks_to_reason else FIRST_TOKEN_SECONDS

    def with_defaults(self, request: Request) -> Request:
        """Fills in the model's own stop rules and sampling."""
        if self._default_sampling:
            sampling = SamplingOptions(**self._default_sampling | request.sampling.given())
            request = replace(request, sampling=sampling)
        rules = request.stop.over(self._default_rules)
        if request.output.is_constrained:
            rules = replace(rules, **dict.fromkeys(PROSE_RULES))
        return replace(request, stop=rules)

    def deciding_part(self, request: Request) -> Request:
        """The request, less what cannot change this model's reply."""
        return request

    def deciding_options(self, request: EmbedRequest) -> EmbedRequest:
        """The same, for a request for embeddings."""
        return request

    def with_system_prompt(self, request: Request) -> Request:
        """Gives the model's own system prompt to a chat that has none."""
        text = self.entry.system_prompt
        if text and (chat := request.chat) and not chat.system:
            return replace(request, prompts=[replace(chat, system=[Message.of("system", text)])])
        return request

    def use(self) -> AbstractAsyncContextManager[None]:
        """Keeps the model loaded. Every member below this one is only for use within it."""
        return nullcontext()

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the same request could get another reply."""

    @property
    @abstractmethod
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together.

        If `stated_context` is None, this is only a bound that no request reaches.
        """

    @property
    def template_date(self) -> str | None:
        """Today's date if the chat template prints it, since it then belongs in the cache key."""
        return None

    @property
    def default_sampling(self) -> Sampling | None:
        """None unless workers run it, and it generates."""
        return None

    @abstractmethod
    def is_greedy(self, request: Request) -> bool: ...

    def prompt_budget(self, request: Request) -> int:
        """The most tokens that the prompt may have."""
        budget = self.context - reply_room(request, self.context)
        return min(budget, self.entry.max_prompt_tokens or budget)

    async def triage(self, job: Job) -> Job:
        """Asks the model whether the question needs a tool, if it is better at that than at
        choosing as it writes. Returns the job as it is then to run."""
        return job

    @abstractmethod
    async def encode(self, job: Job) -> Encoded:
        """Turns the request into what the model takes. Raises RequestError if it cannot."""

    @abstractmethod
    def submit(self, job: Job, encoded: Encoded) -> Generation:
        """Starts the generation, or raises RequestError if there is no room for it.

        It does not await, so no identical request can start between the cache's last look and this.
        """

    @abstractmethod
    async def preview(self, job: Job) -> Preview:
        """Of its chat, with nothing computed or sent."""

    async def count_tokens(self, request: Request) -> int | None:
        """Of its chat's prompt, or None if the model cannot say."""
        return None

    async def prefill(self, job: Job) -> Prefill:
        """Computes a prompt ahead of its request, if the model can."""
        return Prefill(self.name)

    @abstractmethod
    async def embed(
        self, request: EmbedRequest, places: list[int], job: PoolingJob
    ) -> list[Embedding]:
        """Of the inputs at these places. The others are cached, or are repeats."""

    @abstractmethod
    async def rerank(self, request: RerankRequest, job: PoolingJob) -> Ranking: ...
