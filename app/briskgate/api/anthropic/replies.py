"""A reply as an Anthropic message, whole or as events, and errors in that API's form."""

import secrets
from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from briskgate.api.anthropic.blocks import UNSIGNED
from briskgate.api.wire import PartsFormat
from briskgate.chat.blocks import block_json
from briskgate.chat.envelopes import needs_envelope, seal
from briskgate.chat.messages import (
    ANTHROPIC,
    Json,
    Opaque,
    Part,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    fields_in,
)
from briskgate.gateway.events import LEVELS, Delta, Piece
from briskgate.gateway.folding import fields_at
from briskgate.gateway.overflow import Overflow, read_overflow
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import Request

STOP_REASONS: dict[str | None, str] = {
    "tool_calls": "tool_use",
    "max_tokens": "max_tokens",
    "deadline": "max_tokens",
    "interrupted": "max_tokens",
    "context_length": "model_context_window_exceeded",
    "content_filter": "refusal",
}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
DELTAS = {  # the type of each kind's, and the field that has its text
    "text": ("text_delta", "text"),
    "refusal": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(status: int, in_openai_form: Json) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error = in_openai_form["error"]
    message = error["message"]
    if error["code"] == "context_length_exceeded":
        message = _too_long(message)
    return {"type": "error", "error": {"type": kind, "message": message, "code": error["code"]}}


def _too_long(message: str) -> str:
    """Agents compact a chat on these words, and by the two numbers."""
    context, tokens = read_overflow(message, None, {}) or Overflow()
    if context and tokens:
        return f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum"
    return (
        f"prompt is too long: the maximum is {context} tokens" if context else "prompt is too long"
    )


class MessageFormat(PartsFormat):
    """What another API signed travels in an envelope: as the signature of its thinking block, or
    else as a redacted one."""

    dialect = ANTHROPIC

    def __init__(self, reply: Reply, request: Request) -> None:
        super().__init__(reply)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._stop_sequences = request.stop.sequences
        self._has_begun = False
        self._has_refused = False
        self._blocks = 0
        self._is_open = False
        self._hidden: list[Json] = []  # redacted blocks, which wait for a block to follow them
        self._ends_in_text = False
        self._was_signed = False  # the open call, from its start
        self._fields: list[Piece] = []  # that belong to no block, and have yet to be sent
        self._last = Delta(0)

    def whole(self, deltas: list[Delta]) -> Json:
        (self._last,) = deltas
        self._fields = self._last.pieces
        parts = self.reply.message(self._last).parts
        self._has_refused = any(isinstance(part, Refusal) for part in parts)
        shown = [part for part in parts if not _is_hidden(part)]
        if shown and isinstance(shown[-1], Text):  # see `closing_chunks`
            parts = parts[: 1 + max(at for at, part in enumerate(parts) if part is shown[-1])]
        content = [block for part in parts for block in (*_redacted(part), *_shown(part))]
        return self._message(content) | self._ending()

    def opening_chunks(self) -> list[Json]:
        """None, since `message_start` has the prompt's usage, which comes with the first token."""
        return []

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        (self._last,) = deltas
        pieces = self._last.pieces
        leading = len(list(takewhile(lambda piece: piece.kind in LEVELS, pieces)))
        self._fields += pieces[:leading]
        beginning = list(self._begin())
        self._fields += [piece for piece in pieces[leading:] if piece.kind in LEVELS]
        return [*beginning, *self._part_events(self._last)]

    def closing_chunks(self) -> list[Json]:
        """Clients take a message's last block for its answer, so no redacted one follows that. No
        provider demands the signature of a finished answer."""
        events = [*self._begin(), *self._end_part()]
        if not self._ends_in_text:
            events += self._send_hidden()
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        others = fields_at("reply", ANTHROPIC, self._fields)
        return [*events, others | ending, {"type": "message_stop"}]

    def keep_alive(self) -> bytes:
        return self.events([{"type": "ping"}])

    def failure_chunks(self, status: int, error: Json) -> list[Json]:
        return [error_body(status, error)]

    def _begin(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            message: Json = self._message([]) | {"stop_reason": None, "stop_sequence": None}
            message["usage"]["output_tokens"] = 1
            self._fields = [piece for piece in self._fields if piece.kind != "reply"]
            yield {"type": "message_start", "message": message}

    def _open(self, part: Part) -> Iterator[Json]:
        """Another API's reasoning opens with its first text, since it may never have any."""
        self._has_refused |= isinstance(part, Refusal)
        if isinstance(part, ToolCall):
            self._hidden += _redacted(part)
            self._was_signed = needs_envelope(part, ANTHROPIC)
        if (fragment := self._pieces[0].fragment_in(ANTHROPIC)) and fragment.event:
            part = replace(part, native=None)  # that event brings them, as for a first citation
        if not _is_hidden(part):
            yield from self._start_block(block_json(part))

    def _add(self, piece: Piece, event: Json | None) -> Iterator[Json]:
        if piece.text and piece.kind in DELTAS:
            if not self._is_open:
                yield from self._start_block(block_json(Reasoning("")))
            kind, name = DELTAS[piece.kind]
            yield self._block_delta({"type": kind, name: piece.text})
        if event:
            yield event | {"index": self._blocks - 1} if "index" in event else event

    def _close(self, part: Part) -> Iterator[Json]:
        if self._is_open and isinstance(part, Reasoning) and not fields_in(ANTHROPIC, part.native):
            yield self._block_delta({"type": "signature_delta", "signature": _signature(part)})
        yield from self._stop_block()
        if not (isinstance(part, ToolCall) and self._was_signed):
            self._hidden += _redacted(part)

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._send_hidden()
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}
        self._blocks += 1
        self._is_open = True
        self._ends_in_text = block.get("type") == "text"

    def _stop_block(self) -> Iterator[Json]:
        if self._is_open:
            yield {"type": "content_block_stop", "index": self._blocks - 1}
        self._is_open = False

    def _send_hidden(self) -> Iterator[Json]:
        hidden = self._hidden
        self._hidden = []
        for block in hidden:
            yield from self._start_block(block)
            yield from self._stop_block()

    def _block_delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}

    def _message(self, content: list[Json]) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.reply.model}
        others = fields_at("reply", ANTHROPIC, self._fields)
        return others | head | {"content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        last = self._last
        reason = "refusal" if self._has_refused else STOP_REASONS.get(last.stop_reason, "end_turn")
        ending = {"stop_reason": reason, "stop_sequence": None}
        if last.stop_sequence in self._stop_sequences:  # and not one of a plain template's
            ending = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_sequence}
        return ending | fields_at("choice", ANTHROPIC, self._fields)

    def _usage(self) -> Json:
        usage = self.reply.usage
        uncached = usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens
        counts: Json = {
            "input_tokens": max(0, uncached),
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.completion_tokens,
        }
        if usage.reasoning_tokens and not (usage.native and usage.native.dialect == ANTHROPIC):
            counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
        return usage.fields_in(ANTHROPIC) | counts


class EmptyMessageFormat(MessageFormat):
    """For a request of no tokens."""

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole([Delta(0, stop_reason="max_tokens")])

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        return super().chunks([Delta(0, stop_reason="max_tokens")])


def _is_hidden(part: Part) -> bool:
    """It has nothing that a block could show."""
    if fields_in(ANTHROPIC, part.native):
        return False
    return isinstance(part, Opaque) or (isinstance(part, Reasoning) and not part.text)


def _shown(part: Part) -> list[Json]:
    if _is_hidden(part):
        return []
    if isinstance(part, Reasoning) and not fields_in(ANTHROPIC, part.native):
        return [block_json(part) | {"signature": _signature(part)}]
    return [block_json(part)]


def _redacted(part: Part) -> list[Json]:
    is_call = isinstance(part, ToolCall)
    if not (needs_envelope(part, ANTHROPIC) and (is_call or _is_hidden(part))):
        return []
    sealed = replace(part, arguments="") if is_call else part
    return [{"type": "redacted_thinking", "data": seal([sealed])}]


def _signature(part: Reasoning) -> str:
    return seal([part]) if needs_envelope(part, ANTHROPIC) else UNSIGNED
