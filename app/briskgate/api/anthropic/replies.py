"""A reply as an Anthropic message, whole or as events, and errors in that API's form."""

import contextlib
import secrets
from collections.abc import Iterator

import msgspec

from briskgate.api.wire import Json, WireFormat, named_event
from briskgate.gateway.events import CallPiece, Delta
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
SIGNATURE = "unsigned"  # clients send a thought back with one, and nothing here checks it


def error_body(status: int, in_openai_form: Json) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error = in_openai_form["error"]
    return {
        "type": "error",
        "error": {"type": kind, "message": error["message"], "code": error["code"]},
    }


class MessageFormat(WireFormat):
    def __init__(self, reply: Reply, request: Request) -> None:
        super().__init__(reply)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._stop_sequences = request.stop.sequences
        self._has_begun = False
        self._has_refused = False
        self._open: str | None = None  # the type of the last block, until it is closed
        self._blocks = 0
        self._call_blocks: dict[int, int] = {}  # by the call's index
        self._last = Delta(0, "")

    def whole(self, deltas: list[Delta]) -> Json:
        (delta,) = deltas
        content: list[Json] = []
        if delta.reasoning:
            content.append(
                {"type": "thinking", "thinking": delta.reasoning, "signature": SIGNATURE}
            )
        if text := self._text(delta):
            content.append({"type": "text", "text": text})
        content += [self._tool_use(call) | {"input": _input(call)} for call in delta.calls]
        return self._message(content) | self._ending(delta)

    def opening_chunks(self) -> list[Json]:
        """None, since `message_start` has the prompt's usage, which comes with the first token."""
        return []

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        (self._last,) = deltas
        return [*self._begin(), *self._block_events(self._last)]

    def closing_chunks(self) -> list[Json]:
        ending = {
            "type": "message_delta",
            "delta": self._ending(self._last),
            "usage": self._usage(),
        }
        return [*self._begin(), *self._close_block(), ending, {"type": "message_stop"}]

    def failure_chunks(self, status: int, error: Json) -> list[Json]:
        return [error_body(status, error)]

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(map(named_event, chunks))

    def _begin(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            message: Json = self._message([]) | {"stop_reason": None, "stop_sequence": None}
            message["usage"]["output_tokens"] = 1
            yield {"type": "message_start", "message": message}

    def _block_events(self, delta: Delta) -> Iterator[Json]:
        for kind, text in (("thinking", delta.reasoning), ("text", self._text(delta))):
            if text and self._open != kind:
                unsigned = {"signature": ""} if kind == "thinking" else {}
                yield from self._open_block({"type": kind, kind: "", **unsigned})
            if text:
                yield _block_delta(self._blocks - 1, {"type": f"{kind}_delta", kind: text})
        for call in delta.calls:
            if call.index not in self._call_blocks:
                self._call_blocks[call.index] = self._blocks
                yield from self._open_block(self._tool_use(call) | {"input": {}})
            if call.arguments:
                more = {"type": "input_json_delta", "partial_json": call.arguments}
                yield _block_delta(self._call_blocks[call.index], more)

    def _open_block(self, block: Json) -> Iterator[Json]:
        yield from self._close_block()
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}
        self._open = block["type"]
        self._blocks += 1

    def _close_block(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield _block_delta(
                self._blocks - 1, {"type": "signature_delta", "signature": SIGNATURE}
            )
        if self._open:
            yield {"type": "content_block_stop", "index": self._blocks - 1}
        self._open = None

    def _text(self, delta: Delta) -> str:
        """An upstream's refusal is text here, and the stop reason marks it."""
        refusal = delta.extras.message.get("refusal") if delta.extras else None
        self._has_refused |= bool(refusal)
        return delta.text + str(refusal or "")

    def _tool_use(self, call: CallPiece) -> Json:
        return {"type": "tool_use", "id": self.reply.call_id(0, call), "name": call.name}

    def _message(self, content: list[Json]) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.reply.model}
        return head | {"content": content, "usage": self._usage()}

    def _ending(self, last: Delta) -> Json:
        if last.stop_sequence in self._stop_sequences:  # and not one of a plain template's
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_sequence}
        reason = "refusal" if self._has_refused else STOP_REASONS.get(last.stop_reason, "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.reply.usage
        return {
            "input_tokens": max(0, usage.prompt_tokens - usage.cached_tokens),
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _block_delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _input(call: CallPiece) -> Json:
    """Empty if the arguments were cut short, which the stop reason shows."""
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(call.arguments, type=Json)
    return {}
