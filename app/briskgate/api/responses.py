"""/v1/responses on the wire."""

import itertools
import time
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field

from briskgate.api.items import InputItems, output_text
from briskgate.api.logprobs import spell_logprobs
from briskgate.api.schemas import (
    MAX_TOP_LOGPROBS,
    ConversationId,
    GenerationBody,
    Metadata,
    Schema,
    TokenCount,
    Truncation,
)
from briskgate.api.wire import Json, WireFormat
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import Delta
from briskgate.gateway.history.records import Item, new_id
from briskgate.gateway.reply import Reply
from briskgate.gateway.request import Chat, Message, Request


class TextOptions(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "format": [{"type": "text"}],
        "verbosity": ["medium"],
    }


class ReasoningOptions(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"effort": ["none"], "summary": []}


class ResponseBody(GenerationBody):
    unsupported: ClassVar[dict[str, list[Any]]] = GenerationBody.unsupported | {
        "n": [1],
        "background": [False],
        "context_management": [[]],
        "moderation": [],
        "prompt": [],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
    }

    input: Annotated[
        InputItems,
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | InputItems,
        ),
    ] = Field(default=[])
    instructions: str | None = None
    conversation: ConversationId | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Truncation = "disabled"
    max_output_tokens: TokenCount | None = None
    include: list[str] = Field(default=[], max_length=32)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: Metadata = Field(default={})
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tool_choice: Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True

    def to_items(self) -> list[Item]:
        return [each.to_item() for each in self.input]

    def to_request(self) -> Request:
        if self.conversation and self.previous_response_id:
            raise InvalidRequestError(
                "Give conversation or previous_response_id, not both.", param="conversation"
            )
        if not (self.input or self.conversation or self.previous_response_id):
            raise InvalidRequestError("input: Field required", param="input")
        system = [Message("system", self.instructions)] if self.instructions else []
        chat = Chat.of(system + [item.message for item in self.to_items()])
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if has_logprobs else None
        return self._request([chat], logprobs, truncate=self.truncation == "auto")

    def echo(self) -> Json:
        """What a response repeats of its request."""
        repeated = (
            *("instructions", "previous_response_id", "store", "truncation", "metadata"),
            *("temperature", "top_p", "top_logprobs", "tool_choice", "parallel_tool_calls"),
        )
        return {name: getattr(self, name) for name in repeated} | {
            "conversation": {"id": self.conversation} if self.conversation else None,
            "max_output_tokens": self._token_limit(),
            "text": {"format": {"type": "text"}},
            "tools": [],
        }

    def _token_limit(self) -> int | None:
        return self.max_output_tokens or super()._token_limit()


class ResponseFormat(WireFormat):
    def __init__(self, reply: Reply, id_: str, body: ResponseBody) -> None:
        self.reply, self.message_id = reply, new_id("msg")
        self._begun = body.echo() | {
            "id": id_,
            "object": "response",
            "created_at": int(time.time()),
            "model": reply.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
        }
        self._part = {"item_id": self.message_id, "output_index": 0, "content_index": 0}
        self._sequence = itertools.count()

    @cached_property
    def details(self) -> Json:
        """The response once its generation has ended, less its output."""
        (choice,), usage = self.reply.completion().choices, self.reply.usage
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if choice.is_cut_short:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return self._begun | ending | {"stop_reason": choice.stop_reason, "usage": counts}

    def whole(self, deltas: list[Delta]) -> Json:
        (choice,) = deltas
        part = output_text(choice.text) | {"logprobs": spell_logprobs(choice)}
        return self.details | {"output": [self._message(self.details["status"], [part])]}

    def opening_chunks(self) -> list[Json]:
        response: Json = self._begun | {"output": []}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.in_progress", "response": response},
            self._item_event("added", self._message("in_progress", [])),
            self._part_event("content_part.added", part=output_text("")),
        ]

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        return [
            self._part_event("output_text.delta", delta=delta.text, logprobs=spell_logprobs(delta))
            for delta in deltas
            if delta.text or delta.logprobs
        ]

    def closing_chunks(self) -> list[Json]:
        response = self.whole(self.reply.completion().choices)
        (message,) = response["output"]
        (part,) = message["content"]
        return [
            self._part_event("output_text.done", text=part["text"], logprobs=part["logprobs"]),
            self._part_event("content_part.done", part=part),
            self._item_event("done", message),
            {"type": f"response.{response['status']}", "response": response},
        ]

    def failure_chunks(self, error: Json) -> list[Json]:
        """The SDK raises only on an event that has an `error` key, and reads no further."""
        cause = error["error"]
        failure = {"code": "server_error", "message": cause["message"]}
        response = self._begun | {"status": "failed", "error": failure, "output": []}
        return [
            {"type": "response.failed", "response": response},
            cause | error | {"type": "error"},
        ]

    def events(self, chunks: list[Json]) -> bytes:
        events = []
        for chunk in chunks:
            data = msgspec.json.encode(chunk | {"sequence_number": next(self._sequence)})
            events.append(b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), data))
        return b"".join(events)

    def _message(self, status: str, content: list[Json]) -> Json:
        identity = {"type": "message", "id": self.message_id, "role": "assistant"}
        return identity | {"status": status, "content": content}

    def _item_event(self, kind: str, item: Json) -> Json:
        return {"type": f"response.output_item.{kind}", "output_index": 0, "item": item}

    def _part_event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", **self._part, **fields}
