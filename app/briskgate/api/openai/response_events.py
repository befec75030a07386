"""A reply as a response object, and as its stream of events."""

import itertools
from collections.abc import Iterator
from typing import Self

from briskgate.api.openai.listed_items import item_json, reasoning_text, shown_content
from briskgate.api.openai.logprobs import spell_logprobs
from briskgate.api.wire import PartsFormat
from briskgate.chat.items import is_content, shares_item
from briskgate.chat.messages import (
    OPENAI,
    RESPONSES,
    Json,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
)
from briskgate.gateway.events import Delta, Piece, TokenLogprobs
from briskgate.gateway.folding import fields_at, to_message
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.turn import Answer
from briskgate.gateway.reply import Reply

DETAILS = {
    "prompt_tokens_details": "input_tokens_details",
    "completion_tokens_details": "output_tokens_details",
}
INCOMPLETE_REASONS = {"content_filter": "content_filter", "interrupted": None}
DELTAS = {
    "text": "output_text.delta",
    "refusal": "refusal.delta",
    "reasoning": "reasoning_text.delta",
    "call": "function_call_arguments.delta",
}
ADDED = "response.output_item.added"


def describe_response(echo: Json, answer: Answer) -> Json:
    """The response object once its generation has ended, less its output."""
    choice = answer.choice
    usage = answer.usage
    ending: Json = {"status": "completed", "completed_at": answer.ended_at}
    if choice.is_cut_short:
        reason = INCOMPLETE_REASONS.get(str(choice.stop_reason), "max_output_tokens")
        ending = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    of_input = {
        "cached_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
    }
    counts: Json = {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": of_input,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    for given, value in (usage.fields_in(OPENAI) | usage.fields_in(RESPONSES)).items():
        name = DETAILS.get(given, given)
        if name not in counts:
            counts[name] = value
        elif isinstance(value, dict) and isinstance(counts[name], dict):
            counts[name] |= value
    response = _in_progress(echo | fields_at("reply", RESPONSES, choice.pieces), answer) | ending
    own = fields_at("choice", RESPONSES, choice.pieces)
    return response | own | {"stop_reason": choice.stop_reason, "usage": counts}


def _in_progress(echo: Json, reply: Reply | Answer) -> Json:
    return echo | {
        "id": reply.response_id,
        "object": "response",
        "created_at": reply.created_at,
        "model": reply.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
    }


class ResponseFormat(PartsFormat):
    """An item whose opening event is an upstream's has that one's events throughout. For any other
    they are made here, as they are for all text, which stop rules may cut."""

    dialect = RESPONSES

    def __init__(self, reply: Reply, echo: Json) -> None:
        """`echo` is what the response repeats of its request."""
        super().__init__(reply)
        self._echo = echo
        self._begun = _in_progress(echo, reply)
        self._sequence: Iterator[int] = itertools.count()
        self._has_opened: bool = False
        self._index = -1  # of the open item
        self._item: Json = {}
        self._parts: list[Part] = []  # of that item, those that are whole
        self._is_passed_on = False
        self._has_reasoning_text = False
        self._of_message: list[Piece] = []
        self._unsent_logprobs: list[TokenLogprobs] = []
        self._logprobs: list[TokenLogprobs] = []  # of the open part

    def whole(self, deltas: list[Delta]) -> Json:
        answer = self.reply.answer()
        output = list(map(item_json, answer.items))
        content = (
            part for item in output if item.get("type") == "message" for part in item["content"]
        )
        if text := next((part for part in content if part["type"] == "output_text"), None):
            text["logprobs"] = spell_logprobs(answer.choice.logprobs)
        return describe_response(self._echo, answer) | {"output": output}

    def opening_chunks(self) -> list[Json]:
        kinds = () if self._has_opened else ("created", "in_progress")
        self._has_opened = True
        return [self._progress(kind) for kind in kinds]

    def keep_alive(self) -> bytes:
        return self.events(self.opening_chunks() or [self._progress("in_progress")])

    def take_over(self, earlier: Self) -> None:
        self._sequence = earlier._sequence
        self._has_opened = earlier._has_opened

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        (delta,) = deltas
        self._unsent_logprobs += delta.logprobs
        return list(self._part_events(delta))

    def closing_chunks(self) -> list[Json]:
        """A reply with nothing to say has an empty message."""
        response = self.whole([])
        events: list[Json] = []
        if len(response["output"]) > self._index + 1:
            events += self._part_events(Delta(0, [Piece("text", is_first=True)]))
        events += [*self._end_part(), *self._end_item(response["output"][-1])]
        return [*events, {"type": f"response.{response['status']}", "response": response}]

    def failure_chunks(self, status: int, error: Json) -> list[Json]:
        """The SDK raises only on an event that has an `error` key, and reads no further."""
        cause = error["error"]
        is_overflow = cause["code"] == "context_length_exceeded"  # on which agents compact
        failure = {
            "code": cause["code"] if is_overflow else "server_error",
            "message": cause["message"],
        }
        response = self._begun | {"status": "failed", "error": failure, "output": []}
        return [
            {"type": "response.failed", "response": response},
            cause | error | {"type": "error"},
        ]

    def events(self, chunks: list[Json]) -> bytes:
        return super().events([each | {"sequence_number": next(self._sequence)} for each in chunks])

    def _progress(self, kind: str) -> Json:
        return {"type": f"response.{kind}", "response": self._begun | {"output": []}}

    def _open(self, part: Part) -> Iterator[Json]:
        if not (self._parts and shares_item(self._parts[-1], part)):
            yield from self._end_item()
            self._index += 1
            id_ = self.reply.item_id(part, self._index)
            self._item = item_json(Item(Message("assistant", [part]), id_))
            fragment = self._pieces[0].fragment_in(RESPONSES)
            self._is_passed_on = bool(
                fragment and fragment.event and fragment.event["type"] == ADDED
            )
            self._has_reasoning_text = False
            if not self._is_passed_on:
                blank: Json = {"content": []} if is_content(part) else {}
                item = self._item | blank | {"status": "in_progress"}
                item.pop("encrypted_content", None)
                yield {"type": ADDED, "output_index": self._index, "item": item}
        if is_content(part):
            self._logprobs = []
            yield self._part_event("content_part.added", part=shown_content(part, "assistant"))

    def _add(self, piece: Piece, event: Json | None) -> Iterator[Json]:
        if piece.kind == "message":
            self._of_message.append(piece)
        if event:
            yield self._renumbered(event)
        elif piece.kind == "text" and piece.text:
            logprobs = spell_logprobs(self._unsent_logprobs)
            self._logprobs += self._unsent_logprobs
            self._unsent_logprobs = []
            yield self._part_event(DELTAS["text"], delta=piece.text, logprobs=logprobs)
        elif piece.kind == "call" and piece.text and self._item.get("type") == "function_call":
            yield self._event(DELTAS["call"], delta=piece.text)
        elif piece.kind in ("reasoning", "refusal") and piece.text and not self._is_passed_on:
            if piece.kind == "reasoning" and not self._has_reasoning_text:
                self._has_reasoning_text = True
                yield self._part_event("content_part.added", part=reasoning_text(""))
            yield self._part_event(DELTAS[piece.kind], delta=piece.text)

    def _close(self, part: Part) -> Iterator[Json]:
        if is_content(part):
            yield from self._end_content(part)
        elif self._has_reasoning_text and isinstance(part, Reasoning):
            yield self._part_event("reasoning_text.done", text=part.text)
            yield self._part_event("content_part.done", part=reasoning_text(part.text))
        elif isinstance(part, ToolCall) and not self._is_passed_on:
            yield from self._end_call(item_json(Item(Message("assistant", [part]), "")))
        self._parts.append(part)

    def _end_content(self, part: Part) -> Iterator[Json]:
        """A chat upstream's annotations are of its message, and go out once they are whole."""
        (content,) = self._item_of([part])["content"]
        if isinstance(part, Text):
            content["logprobs"] = spell_logprobs(self._logprobs + self._unsent_logprobs)
            for at, each in enumerate(content["annotations"] if self._of_message else ()):
                added = {"annotation_index": at, "annotation": each}
                yield self._part_event("output_text.annotation.added", **added)
            yield self._part_event("output_text.done", text=part.text, logprobs=content["logprobs"])
        elif content["type"] == "refusal":
            yield self._part_event("refusal.done", refusal=content["refusal"])
        yield self._part_event("content_part.done", part=content)

    def _end_call(self, item: Json) -> Iterator[Json]:
        if item["type"] == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("function_call_arguments.done", **call)
        elif item["type"] == "custom_tool_call":  # its text is within JSON until it is whole
            yield self._event("custom_tool_call_input.delta", delta=item["input"])
            yield self._event("custom_tool_call_input.done", input=item["input"])

    def _end_item(self, item: Json | None = None) -> Iterator[Json]:
        if self._parts:
            item = item or self._item_of(self._parts)
            self._parts = []
            yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def _item_of(self, parts: list[Part]) -> Json:
        native = to_message(self._of_message).native
        return item_json(Item(Message("assistant", parts, native=native), self._item["id"]))

    def _renumbered(self, event: Json) -> Json:
        ours: Json = {"output_index": self._index, "item_id": self._item.get("id")}
        if event["type"] == ADDED and event.get("item"):
            ours["item"] = event["item"] | {"id": self._item["id"]}
            if "call_id" in self._item:
                ours["item"]["call_id"] = self._item["call_id"]
        return event | {name: value for name, value in ours.items() if name in event}

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, content_index=len(self._parts), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._item["id"], "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}
