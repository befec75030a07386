"""The part of the wire format that chat and text completions share."""

import secrets
from abc import abstractmethod
from typing import ClassVar

from briskgate.api.openai.fields import StreamOptions
from briskgate.api.wire import WireFormat
from briskgate.chat.messages import OPENAI, Json
from briskgate.chat.writing import lay_over
from briskgate.gateway.events import Delta
from briskgate.gateway.folding import fields_at
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import Request


class ChoicesFormat(WireFormat):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    terminator = b"data: [DONE]\n\n"

    def __init__(self, reply: Reply, request: Request, *, options: StreamOptions) -> None:
        super().__init__(reply)
        self._with_logprobs = request.sampling.logprobs is not None
        self._with_prediction = request.prediction is not None
        self._options = options
        id_ = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": id_, "created": reply.created_at, "model": reply.model}

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(d, self._whole_text(d)) for d in deltas]
        body = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        pieces = (piece for delta in deltas for piece in delta.pieces)
        return fields_at("reply", OPENAI, pieces) | self._head | body

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        chunks = []
        for delta in deltas:
            chunk = self._chunk([self._choice(delta, self._chunk_text(delta))])
            chunks.append(
                fields_at("reply", OPENAI, delta.pieces) | chunk if delta.has_fields else chunk
            )
        return chunks

    def closing_chunks(self) -> list[Json]:
        last: Json = {"usage": self._usage()} if self._options.include_usage else {}
        if self._options.include_drafts:
            last["drafted_tokens"] = self.reply.usage.drafted_tokens
        return [self._chunk([]) | last] if last else []

    def failure_chunks(self, status: int, error: Json) -> list[Json]:
        return [error]

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _choice(self, delta: Delta, text: Json) -> Json:
        choice = {
            "index": delta.index,
            **text,
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": _finish_reason(delta),
            "stop_reason": delta.stop_reason,
        }
        return choice | fields_at("choice", OPENAI, delta.pieces) if delta.has_fields else choice

    def _usage(self) -> Json:
        usage = self.reply.usage
        counts: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        if usage.cache_write_tokens:
            counts["prompt_tokens_details"]["cache_write_tokens"] = usage.cache_write_tokens
        if self._with_prediction:
            counts["completion_tokens_details"] |= {
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            }
        lay_over(counts, usage.fields_in(OPENAI))
        return counts

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


def _finish_reason(delta: Delta) -> str | None:
    if delta.stop_reason in (None, "tool_calls", "content_filter"):
        return delta.stop_reason
    return "length" if delta.is_cut_short else "stop"
