"""The chunks that an upstream streams, for chat and for text."""

from typing import Annotated, Any, get_args

import msgspec

from briskgate.gateway.events import Candidate, StopReason, TokenLogprobs
from briskgate.gateway.models.remote.attempt import upstream_failure

Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)] | None


class Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class Call(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[Call] | None = None


class Entry(msgspec.Struct):
    token: str
    logprob: float | None = None
    raw: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: list["Entry"] | None = None

    def candidate(self) -> Candidate:
        piece = self.token.encode() if self.raw is None else bytes(each % 256 for each in self.raw)
        # Null is minus infinity, but for a prompt's first token, which has no alternatives.
        is_impossible = self.logprob is None and self.top_logprobs != []
        return Candidate(piece, -9999.0 if is_impossible else self.logprob)


class Logprobs(msgspec.Struct):
    content: list[Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    def entries(self) -> list[Entry]:
        tokens = self.tokens or []
        logprobs = self.token_logprobs or []
        tops = self.top_logprobs or [None] * len(tokens)
        return self.content or [
            Entry(token, logprob, None, [Entry(*each) for each in (top or {}).items()])
            for token, logprob, top in zip(tokens, logprobs, tops, strict=False)
        ]


class Choice(msgspec.Struct):
    index: int = 0
    delta: Message | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # Briskgate's own, or vLLM's: the stop sequence or token

    @property
    def content(self) -> str:
        delta = self.delta or Message()
        return self.text or delta.content or delta.refusal or ""

    @property
    def reasoning(self) -> str:
        thought = self.delta and (self.delta.reasoning_content or self.delta.reasoning)
        return thought if isinstance(thought, str) else ""

    @property
    def calls(self) -> list[Call]:
        return (self.delta.tool_calls if self.delta else None) or []

    @property
    def reason(self) -> StopReason | None:
        reasons: tuple[StopReason, ...] = get_args(StopReason)
        if not self.finish_reason:
            return None
        if self.finish_reason in ("abort", "error"):
            raise upstream_failure(f"it ended the reply with {self.finish_reason}")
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
    cached_tokens: Count = None
    reasoning_tokens: Count = None


class Counts(msgspec.Struct):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Counts | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(Chunk)


def read_chunk(data: bytes) -> Chunk:
    try:
        chunk = _decoder.decode(data)
    except (ValueError, RecursionError) as error:
        raise upstream_failure(f"it sent a chunk that cannot be read ({error})") from None
    if error_ := chunk.error:
        message = error_.get("message") if isinstance(error_, dict) else error_
        raise upstream_failure(str(message).rstrip("."))
    return chunk
