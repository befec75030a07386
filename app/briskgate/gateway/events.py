"""What a backend says of a reply as it makes it. Deltas are also the stored form of a cached reply.

A choice is a run of parts, and each part is whole before the next begins.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import msgspec

from briskgate.chat.messages import Json
from briskgate.errors import RequestError

Whole = Literal["end_token", "json", "tool_calls"]
LongEnough = Literal["stop_sequence", "sentences", "regex", "repetition"]
CutShort = Literal["max_tokens", "context_length", "deadline", "content_filter", "interrupted"]
StopReason = Literal[Whole, LongEnough, CutShort]
PartKind = Literal["text", "reasoning", "refusal", "call", "opaque"]
Level = Literal["message", "choice", "reply"]  # for native fields that belong to no part
LEVELS = frozenset(get_args(Level))
_CUT_SHORT = get_args(CutShort)


class Candidate(msgspec.Struct, frozen=True, array_like=True, gc=False):
    piece: bytes  # a token can be part of a character
    logprob: float | None  # None for a prompt's first token


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    chosen: Candidate
    top: list[Candidate]
    offset: int  # characters of the choice's text before this token


class Fragment(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Native fields as they stream. They add up as OpenAI's SDK adds up deltas."""

    dialect: str
    fields: Json = {}
    event: Json | None = None  # as it came, for a client that streams the same dialect
    replaces: bool = False  # all of the fields before it
    issuer: str | None = None  # as for a Native


class Piece(msgspec.Struct, array_like=True, gc=False):
    """More of the choice's last part, or the start of its next."""

    kind: PartKind | Level
    text: str = ""  # of a call, its arguments
    is_first: bool = False
    name: str = ""  # in a first piece: the tool's, or the kind of an opaque part
    id: str | None = None  # in a call's first piece, an upstream's own
    native: Fragment | None = None

    def fragment_in(self, dialect: str) -> Fragment | None:
        return self.native if self.native and self.native.dialect == dialect else None


class Delta(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """More of one choice. Its last delta has a stop reason."""

    index: int
    pieces: list[Piece] = []
    logprobs: list[TokenLogprobs] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None  # the one that ended it, if that is known

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces if piece.kind == "text"])

    @property
    def has_fields(self) -> bool:
        """Native ones. It is asked for every chunk, where a generator would cost more."""
        for piece in self.pieces:  # noqa: SIM110
            if piece.native:
                return True
        return False

    @property
    def is_cut_short(self) -> bool:
        return self.stop_reason in _CUT_SHORT


class Usage(msgspec.Struct):
    """As an event, it adds to the counts so far."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's, as are the next two
    restored_tokens: int = 0  # of the cached ones, those that came from Redis or the disk
    cache_write_tokens: int = 0  # that an upstream bills for caching
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion's, as are the next three
    drafted_tokens: int = 0  # those that took no step of their own
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    native: Fragment | None = None  # an upstream's other counts

    def fields_in(self, dialect: str) -> Json:
        return self.native.fields if self.native and self.native.dialect == dialect else {}


class Counted(NamedTuple):
    """An upstream's own counts, which take the place of those so far."""

    usage: Usage


class Prompted(NamedTuple):
    """Another process has encoded the request."""

    prompt_tokens: int
    dropped_turns: int


class Started(NamedTuple):
    """Its first step on a worker."""

    at: float  # by perf_counter


class Sent(NamedTuple):
    """An upstream has taken the request, in this form. Another may yet answer in its place."""

    upstream: int  # its place in the model's list
    url: str
    prompt_tokens: int  # a guess
    dropped_turns: int
    dropped_fields: Sequence[str]
    ignored_tools: Sequence[str]


class PassedOver(NamedTuple):
    """A model, or one of its upstreams, was asked and did not answer."""

    model: str
    upstream: int | None
    reason: str


Timing = Literal["hurried", "expired"]  # its deadline closed its reasoning, or has come
Event = Usage | Counted | Prompted | Started | Sent | PassedOver | Timing | RequestError


class Completion(msgspec.Struct, frozen=True):
    choices: list[Delta]
    usage: Usage
    dropped_turns: int
    sent: Sent | None = None
