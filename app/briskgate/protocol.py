"""The messages between the gateway and a worker: msgpack, each behind a 4-byte length."""

import struct
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec.structs import replace

_LENGTH = struct.Struct("<I")

DraftSource = Literal["context", "replies", "prediction", "model"]
# A model of the last two kinds is a pooling model: it reads a whole text, and gives one result.
Task = Literal["generate", "embed", "rerank"]


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """How a token is chosen. The defaults change nothing and choose greedily."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to report beside the chosen token

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1 or self.top_p < 1e-6


class Source(msgspec.Struct, frozen=True):
    """A model on the local disk, with its adapter merged."""

    folder: str
    tokenizer_folder: str
    base_folder: str  # its chat template stands if the tokenizer's folder has none
    draft: "Source | None" = None


class Adapter(msgspec.Struct, frozen=True):
    """One that is applied beside its base, packed for a runner."""

    folder: str
    runner: str
    size: int
    text_folder: str | None  # where its own tokenizer is, if it has one


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """How all the workers of a model will run it."""

    runner: Literal["cpu", "torch"]
    devices: list[str]  # one for each worker
    dtype: str
    quantization: str
    kv_bytes: int  # for each worker
    weight_bytes: int  # an estimate, for one copy
    reason: str
    task: Task = "generate"
    step_tokens: int | None = None  # in place of the load's
    draft: "Load | None" = None  # of its draft model, with a source and a plan

    @property
    def weight_copies(self) -> int:
        """The CPU runner's workers all map one file, and torch's each load their own."""
        return 1 if self.runner == "cpu" else len(self.devices)


class ContextStore(msgspec.Struct, frozen=True, kw_only=True):
    """Where workers keep KV blocks, for each other and for later."""

    kind: Literal["redis", "disk"]
    location: str  # a URL or a folder
    prefix: str = ""  # of Redis's keys
    budget: int
    ttl_seconds: float


class Load(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Without a plan, a worker answers with one. With a plan, it loads the model and serves it."""

    model: str
    cache_dir: str
    revision: str | None = None
    adapter: str | None = None
    task: Task | None = None  # by default, what the model's files say
    device: str = "auto"
    dtype: str = "auto"
    quantization: str = "auto"
    activations: str = "auto"
    trust_remote_code: bool = False
    model_kwargs: dict[str, Any] = {}
    workers: int = 1
    threads: int
    max_context: int | None
    kv_bytes: int
    may_grow_kv: bool = False  # on a GPU with room for more
    step_tokens: int
    may_grow_step: bool = False  # likewise
    step_seconds: float | None = None
    max_batch: int
    speculation: bool = False
    draft_model: str | None = None  # NAME or NAME:PRECISION
    is_draft: bool = False  # this is the load of one
    reply_index_bytes: int = 0  # for each scope
    all_index_bytes: int = 0
    context_store: ContextStore | None = None
    source: Source | None = None  # once it is known, nothing is downloaded
    plan: Plan | None = None
    slot: int = 0  # which of the workers this is
    lora: str | None = None  # with this, it only prepares that adapter, and answers with a plan

    @property
    def wants_mtp(self) -> bool:
        """A draft model takes the place of the checkpoint's own head."""
        return self.speculation and not self.draft_model


class Grammar(msgspec.Struct, frozen=True):
    lark: str  # in llguidance's dialect
    # The reply is free until one of these texts, and the grammar is of what follows that.
    triggers: tuple[str, ...] = ()
    is_anchored: bool = False  # a trigger counts only if it opens the reply


class Thinking(msgspec.Struct, frozen=True, kw_only=True):
    """For a reply that may begin with a thought, to which its grammar does not apply."""

    opening: str
    closing: str
    is_open: bool  # the prompt has opened it
    opening_token: int | None  # None if the opening is several tokens
    ending: list[int]  # the tokens that close it, when it has to be closed
    gap: list[int]  # the white space between that and the answer
    budget: int | None = None  # of tokens
    due: float | None = None  # the reply's deadline, by perf_counter


# In a section of the kind "heading" only a heading may come. The last two follow the grammar.
SectionKind = Literal["heading", "thought", "text", "format", "calls"]


class Heading(msgspec.Struct, frozen=True):
    tokens: tuple[int, ...]  # with none, any token that is in no other heading leads there
    section: str  # the one that it leads to


class Section(msgspec.Struct, frozen=True):
    kind: SectionKind
    headings: list[Heading]  # the ways out of it


class Outline(msgspec.Struct, frozen=True, kw_only=True):
    """For a reply that is made of sections between control tokens."""

    sections: dict[str, Section]
    first: str
    markers: frozenset[int]  # they may come only in a heading, or where the grammar has them
    may_end_in_thought: bool
    thought_closing: list[int]  # the tokens that close a thought, when it has to be closed
    budget: int | None = None  # these two are as for Thinking
    due: float | None = None


class Texts(msgspec.Struct, frozen=True):
    """For a pooling model, whose prompt is several texts end to end."""

    lengths: list[int]
    types: list[int] = []  # of each token, if some belong to the second text of a pair


class Generate(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    id: int
    prompt: list[int]
    max_tokens: int
    end_tokens: list[int]
    seed: int
    sampling: Sampling
    scope: str = ""  # with whom it may share KV: a tenant and a model. "" is everyone
    epoch: int = 0  # and only within this, which changes when one of the tenant's users is erased
    public_tokens: int = 0  # its first so many tokens are shared with everyone
    adapter: Adapter | None = None
    is_spare: bool = False  # to be computed only while there is nothing else to do
    resumed: list[int] = []  # the reply so far, from a worker that died
    priority: int = 0  # lower goes first
    grammar: Grammar | None = None
    thinking: Thinking | None = None
    outline: Outline | None = None  # in place of `thinking`
    scores_prompt: bool = False  # the logprobs of its own tokens are wanted too
    start_by: float | None = None  # by perf_counter, which all processes share
    prediction: list[int] = []
    tool_steps: int = 0  # the model's own messages since the last question
    may_store: bool = False  # its KV may be stored, and its reply kept to guess later ones from
    texts: Texts | None = None  # then the reply is one Token, which has their results


class Sibling(msgspec.Struct, frozen=True, tag=True):
    """Another choice for the last Generate, whose prompt is then sent and hashed only once."""

    id: int
    seed: int
    start_by: float | None

    def of(self, first: Generate) -> Generate:
        return replace(first, id=self.id, seed=self.seed, start_by=self.start_by)


class Cancel(msgspec.Struct, frozen=True, tag=True):
    id: int


class Forget(msgspec.Struct, frozen=True, tag=True):
    """In each scope that matches, erase the index of replies, and store no earlier KV."""

    pattern: str  # * is any text


class Ping(msgspec.Struct, frozen=True, tag=True):
    """Like any message, it is answered with a frame."""


class Profiling(msgspec.Struct, frozen=True, tag=True):
    """Turning it off is answered with a Profile."""

    is_on: bool


class Profile(msgspec.Struct, frozen=True, tag=True):
    stacks: list[tuple[list[str], float]]  # frames from the outermost in, and seconds


class TextFormat(msgspec.Struct, frozen=True, kw_only=True):
    """What a pooling model's files ask to have done to a text before it is tokenized."""

    prompt: str = ""  # goes before each text, or in a chat template is the system's message
    lowercases: bool = False
    messages: Literal["auto", "flat", "structured"] | None = None  # None for no chat template
    template_variables: dict[str, Any] = {}


class PoolingFacts(msgspec.Struct, frozen=True, kw_only=True):
    dimensions: int  # of a text's result
    is_normalized: bool
    text_format: TextFormat
    step_tokens: int


class ExpertFacts(msgspec.Struct, frozen=True, kw_only=True):
    count: int  # in a layer
    per_token: int
    share_of_reading: float  # of the bytes of weights that one token reads


class ModelFacts(msgspec.Struct, frozen=True, kw_only=True):
    """What a runner loaded, read from the loaded arrays."""

    fingerprint: str  # on the CPU runner, equal fingerprints give bit-identical logits
    runner: str
    device: str
    kernels: str
    threads: int
    dtype: str
    quantization: str
    activations: str | None = None  # of the CPU runner's projections
    weight_bytes: int
    weight_types: dict[str, int]  # bytes of each
    batching: bool = True  # else one sequence at a time, and no prefix reuse
    batch_invariant: bool = False  # a token's logits do not depend on what else is in the step
    vocab_size: int
    context: int
    block_tokens: int
    kv_blocks: int
    kv_bytes: int
    state_blocks: int = 0  # of those, what one sequence's recurrent state takes
    experts: ExpertFacts | None = None
    has_mtp: bool = False  # the checkpoint's own head for multi-token prediction drafts for it
    draft_model: str | None = None
    draft: "ModelFacts | None" = None
    pooling: PoolingFacts | None = None


class Planned(msgspec.Struct, frozen=True, tag=True):
    source: Source
    plan: Plan
    free_bytes: int | None = None  # on the fullest of the plan's devices, before it is loaded
    context: int | None = None  # as the model's config states it
    adapter: Adapter | None = None  # the load's `lora`


class Loaded(msgspec.Struct, frozen=True, tag=True):
    plan: Plan  # as carried out
    facts: ModelFacts


class LoadFailed(msgspec.Struct, frozen=True, tag=True):
    reason: str


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Token(msgspec.Struct, frozen=True, array_like=True):
    id: int  # of the Generate
    token: int
    logprobs: Logprobs | None
    cached_tokens: int
    restored_tokens: int  # of those, how many came from Redis
    last: bool
    is_closing: bool  # it completes the grammar
    is_predicted: bool = False  # the request's prediction had it in this place
    is_hurried: bool = False  # the deadline has closed its sequence's thought
    is_drafted: bool = False  # a right guess let it come in the same step as the last
    pooled: bytes = b""  # float32 [texts, dimensions]


class Scores(msgspec.Struct, frozen=True, array_like=True):
    """The logprobs of a run of a prompt's tokens."""

    id: int
    start: int  # the position of the first
    logprobs: list[Logprobs]


FailureKind = Literal["fault", "grammar", "late"]


class Failure(msgspec.Struct, frozen=True, array_like=True):
    id: int
    reason: str
    kind: FailureKind


class Counters(msgspec.Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0
    steps: int = 0
    computed_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    seconds_per_step: float = 0.0  # lately
    seconds_per_token: float = 0.0  # of a prompt, lately; 0 if unknown


class Working(msgspec.Struct, frozen=True, tag=True):
    """Word from within a step: that sequences are having their first, or that a long one moves."""

    started: list[int] = []  # the ids of those
    at: float = 0.0  # by perf_counter


class Frame(msgspec.Struct, frozen=True, tag=True):
    """All that one step produced."""

    tokens: list[Token]
    failures: list[Failure]
    counters: Counters
    batch_size: int = 0
    context_blocks: dict[str, int] = {}  # the context cache's, by event, since the last frame
    drafts: dict[DraftSource, tuple[int, int]] = {}  # tokens proposed in this step, and accepted
    scores: list[Scores] = []  # they come before any token of their sequence


ToWorker = Load | Generate | Sibling | Cancel | Forget | Ping | Profiling
ToGateway = Planned | Loaded | LoadFailed | Working | Frame | Profile
Message = TypeVar("Message")


def encode(message: ToWorker | ToGateway) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Decoder(Generic[Message]):
    """Turns bytes, split anywhere, back into messages."""

    def __init__(self, messages: object) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(messages)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
