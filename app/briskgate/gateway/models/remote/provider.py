"""What the gateway needs from an API that upstreams speak. It is all that knows their JSON."""

import binascii
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

import msgspec
import pydantic_core

from briskgate.chat.messages import Json, Tool
from briskgate.gateway.events import LEVELS, Piece, StopReason, Usage
from briskgate.gateway.folding import LABELS
from briskgate.gateway.models.remote.adapting import CROSSING_HINTS, drop_harmless
from briskgate.gateway.models.remote.errors import AttemptError, read_status
from briskgate.gateway.models.remote.listing import Listing, read_listing
from briskgate.gateway.models.remote.logprobs import Logprobs
from briskgate.gateway.pooling import Vector, floats
from briskgate.gateway.request import Need, Request
from briskgate.settings import UpstreamEntry

MAX_COUNT = 2**40
# With these values, sampling fields ask for nothing.
IDLE_SAMPLING = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p"), (0,)),
    "repetition_penalty": (1,),
    "top_k": (0, -1),
}
Value = TypeVar("Value")
Get = Callable[[str], Awaitable[tuple[int, bytes]]]  # from a path to a status and a body


class Outgoing(NamedTuple):
    """A request as one upstream gets it. Its body changes if that one refuses it."""

    path: str
    body: Json
    dropped_fields: list[str]
    is_translated: bool = False  # its client speaks another API


@dataclass(slots=True)
class Step:
    """More of one choice. Each piece has a key, which is the same for all those of one part."""

    pieces: list[tuple[Hashable, Piece]] = field(default_factory=list)
    choice: int = 0
    logprobs: Logprobs | None = None
    reason: StopReason | None = None
    stop_sequence: str | None = None

    @property
    def has_output(self) -> bool:
        """Labels and empty values are none, since a server that hangs may go on sending them."""
        for _, piece in self.pieces:
            if piece.text or piece.name or (piece.kind not in LEVELS and piece.kind != "text"):
                return True
            if piece.kind == "message" and piece.native and _has_content(piece.native.fields):
                return True
        return bool(self.logprobs)


class Chunk(NamedTuple):
    steps: Sequence[Step] = ()
    usage: Usage | None = None  # so far, with 0 for a count that is not stated


class StreamReader(ABC):
    """For one reply."""

    is_done = False  # the upstream has said that its stream is complete

    @abstractmethod
    def read(self, data: bytes) -> Chunk:
        """Of one event. Raises AttemptError, also for an event that reports an error."""


class Provider(ABC):
    dialect: ClassVar[str]
    # The request's options that it can say, each with its own name for it if it has one.
    options: ClassVar[Mapping[str, str]]
    borrowed: ClassVar[frozenset[str]] = frozenset()  # its fields that other APIs' clients send
    count_field: ClassVar[str] = "input_tokens"  # of the answer to `counting`
    fewest_tokens: ClassVar[int] = 1  # that a reply can be limited to
    most_inputs: ClassVar[int] = 2**31  # in one call for embeddings
    names_stop_sequence: ClassVar[bool] = True  # else the gateway looks for them too

    def __init__(self, entry: UpstreamEntry, model: str) -> None:
        self.entry = entry
        self.model = model

    def credentials(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def build(self, request: Request, listing: Listing) -> Outgoing:
        """Its messages hold native fields of this dialect only, and `unmet` has found nothing.
        Raises InvalidRequestError for a part that it cannot say."""

    @abstractmethod
    def reader(self, request: Request, issuer: str) -> StreamReader:
        """`issuer` marks what the upstream signs."""

    def read_error(self, status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
        return read_status(status, headers, body)

    def adapt(self, outgoing: Outgoing, error: AttemptError) -> list[str] | None:
        """Changes a refused body in a way that leaves its reply as it is. Returns the names of
        what it took out, or None if it has changed nothing."""
        return drop_harmless(outgoing.body, error) or None

    async def probe(self, get: Get) -> tuple[int, Listing | None]:
        """A status, and what the upstream says of the model, by a call that costs nothing."""
        status, body = await get("models")
        return status, read_listing(body, self.model)

    def counting(self, outgoing: Outgoing) -> tuple[str, Json] | None:
        """The path and body that ask how many tokens this request has, if there is such a route."""
        return None

    def pooling(self, path: str, body: Json) -> tuple[str, Json] | None:
        """For embeddings or a ranking, given in OpenAI's form. None if it has no such route."""
        return path, body | {"model": self.model}

    def read_vectors(self, reply: bytes) -> tuple[list[Vector], int | None] | None:
        """With the count of tokens, if that is stated. None if the reply is in OpenAI's form."""
        return None

    def own_fields(self, request: Request) -> Json | None:
        """Those that the client sent, over the model's defaults, if it speaks this dialect."""
        if not (request.origin and request.dialect == self.dialect):
            return None
        return self.sampling(request) | request.origin.native.fields

    def borrowed_fields(self, request: Request) -> Json:
        if not request.origin or self.borrowed.isdisjoint(request.origin.other_fields):
            return {}
        return {k: v for k, v in request.origin.native.fields.items() if k in self.borrowed}

    def sampling(self, request: Request) -> Json:
        given = request.sampling.given().items()
        return {self.options[name]: value for name, value in given if self.options.get(name)}

    def unmet(self, request: Request) -> Iterator[Need]:
        """What a client of another API asks for that would change the reply, and cannot be said."""
        if request.dialect == self.dialect and request.chat:
            return
        for need in request.origin.needs if request.origin else ():
            is_harmless = need.param in CROSSING_HINTS or need.param in self.borrowed
            if need.kind in ("field", "unknown") and not is_harmless:
                yield need
        for option, param in _options_asked(request):
            if option not in self.options:
                yield Need(param)

    def hints_left_out(self, request: Request) -> list[str]:
        """Of a client of another API."""
        names = request.origin.other_fields if request.origin else []
        names += ["prediction"] if request.prediction is not None else []
        return [name for name in names if name not in self.borrowed]


def _options_asked(request: Request) -> Iterator[tuple[str, str]]:
    """Each with the field that asks for it."""
    for name, value in request.sampling.given().items():
        if value not in IDLE_SAMPLING.get(name, ()):
            yield name, name
    chat = request.chat
    asked = {
        "prompt": not chat,
        "n": request.n > 1,
        "seed": request.seed is not None,
        "chat_template_kwargs": chat and chat.variables,
        "add_generation_prompt": chat and not chat.opens_reply,
    }
    yield from ((name, name) for name, is_asked in asked.items() if is_asked)
    if chat and chat.open_message:
        yield "prefill", "continue_final_message" if request.dialect != "anthropic" else "messages"
    if request.output.grammar:
        yield "grammar", request.output.schema_field


def callable_tools(request: Request) -> list[Tool]:
    names = set(request.output.callable)
    return [tool for tool in request.tools if tool.name in names]


def parse_event(data: bytes) -> Json:
    try:
        fields = pydantic_core.from_json(data, allow_inf_nan=False)  # which limits nesting
    except ValueError:
        raise AttemptError("it sent a chunk that is not JSON") from None
    return typed(dict, fields, "a chunk") or {}


def typed(kind: type[Value], value: object, what: str) -> Value | None:
    if value is None or isinstance(value, kind):
        return value
    raise AttemptError(f"it sent {what} of the wrong type")


def take(kind: type[Value], fields: Json, name: str) -> Value | None:
    """Readers take the fields that they know out of an object, and pass on what is left."""
    return typed(kind, fields.pop(name, None), name)


def count(fields: object, name: str) -> int:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if type(value) is int and 0 <= value <= MAX_COUNT else 0


def to_vector(raw: msgspec.Raw) -> Vector:
    """Some upstreams send numbers whatever the encoding that was asked for."""
    given: str | list[float] = msgspec.json.decode(raw, type=str | list[float])
    vector = binascii.a2b_base64(given) if isinstance(given, str) else array("f", given).tobytes()
    if not vector or not math.isfinite(sum(floats(vector))):
        raise ValueError("a vector is empty, or not finite")
    return vector


def without_nulls(fields: Json) -> Json:
    return (
        {name: value for name, value in fields.items() if value is not None} if fields else fields
    )


def _has_content(fields: Json) -> bool:
    values = (value for name, value in fields.items() if name not in LABELS)
    return any(_has_content(each) if isinstance(each, dict) else each for each in values)
