"""The chunks that an upstream streams, for chat and for text."""

from typing import Any, get_args

import msgspec

from briskgate.gateway.events import Candidate, StopReason, TokenLogprobs
from briskgate.pool.upstreams import upstream_failure


class Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class Call(msgspec.Struct):
    index: int = 0
    function: Function = msgspec.field(default_factory=Function)


class Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[Call] | None = None


class Entry(msgspec.Struct):
    token: str
    logprob: float | None = None
    raw: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: list["Entry"] | None = None

    def candidate(self) -> Candidate:
        piece = self.token.encode() if self.raw is None else bytes(each % 256 for each in self.raw)
        return Candidate(piece, -9999.0 if self.logprob is None else self.logprob)


class Logprobs(msgspec.Struct):
    content: list[Entry] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None

    def entries(self) -> list[Entry]:
        tops = self.top_logprobs or [None] * len(self.tokens)
        return self.content or [
            Entry(token, logprob, None, [Entry(*each) for each in (top or {}).items()])
            for token, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=False)
        ]


class Choice(msgspec.Struct):
    index: int = 0
    delta: Message = msgspec.field(default_factory=Message)
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # Briskgate's own, or vLLM's: the stop sequence or token

    @property
    def content(self) -> str:
        return self.text or self.delta.content or self.delta.refusal or ""

    @property
    def reason(self) -> StopReason | None:
        reasons: tuple[StopReason, ...] = get_args(StopReason)
        if not self.finish_reason:
            return None
        if known := [each for each in reasons if each in (self.stop_reason, self.finish_reason)]:
            return known[0]
        if self.finish_reason == "length":
            return "max_tokens"
        return "stop_sequence" if isinstance(self.stop_reason, str) else "end_token"

    def token_logprobs(self, offset: int) -> list[TokenLogprobs]:
        found = []
        for entry in self.logprobs.entries() if self.logprobs else ():
            top = [each.candidate() for each in entry.top_logprobs or ()]
            found.append(TokenLogprobs(entry.candidate(), top, offset))
            offset += len(entry.token)
        return found


class Details(msgspec.Struct):
    cached_tokens: int | None = None


class Counts(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: Details | None = None


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Counts | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(Chunk)


def read_chunk(data: bytes) -> Chunk:
    try:
        chunk = _decoder.decode(data)
    except ValueError as error:
        raise upstream_failure(f"it sent a chunk that cannot be read ({error})") from None
    if error_ := chunk.error:
        message = error_.get("message") if isinstance(error_, dict) else error_
        raise upstream_failure(str(message).rstrip("."))
    return chunk
