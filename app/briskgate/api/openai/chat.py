"""/v1/chat/completions on the wire."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import Field, PlainValidator

from briskgate.api.common_fields import MAX_MESSAGES
from briskgate.api.openai.chat_fields import ChatFields
from briskgate.api.openai.choices import ChoicesFormat
from briskgate.api.openai.fields import (
    MAX_TOP_LOGPROBS,
    Translated,
)
from briskgate.api.openai.logprobs import spell_logprobs
from briskgate.api.openai.tools import to_output
from briskgate.chat.envelopes import needs_envelope, seal
from briskgate.chat.items import split_items
from briskgate.chat.messages import OPENAI, Json, Tool, ToolCall
from briskgate.chat.reading import MAX_ID_CHARACTERS, MAX_TOOLS, ChatMessage, ChatTool, text_parts
from briskgate.chat.writing import lay_over
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import Delta, Piece
from briskgate.gateway.folding import added_up, to_message
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.turn import Continuation
from briskgate.gateway.request import Need, Output
from briskgate.validation import Schema

TEXT_FIELDS = {"text": "content", "reasoning": "reasoning_content", "refusal": "refusal"}


class Prediction(Schema):
    type: Literal["content"]
    content: Annotated[list[str], text_parts("text")]


def _read_tool(given: object) -> ChatTool | None:
    """None for one that is not a function, which only an upstream can offer."""
    kind = given.get("type") if isinstance(given, dict) else None
    return None if isinstance(kind, str) and kind != "function" else ChatTool.model_validate(given)


AnyTool = Annotated[ChatTool | None, PlainValidator(_read_tool, json_schema_input_type=ChatTool)]


class ChatBody(ChatFields):
    only_for_upstreams: ClassVar[dict[str, list[Any]]] = {
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "moderation": [],
        "guided_whitespace_pattern": [],
        "verbosity": ["medium"],
        "web_search_options": [],
        "store": [False],
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[AnyTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    prediction: Prediction | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def translate(self) -> Translated:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true.", param="top_logprobs")
        if self.conversation and self.n > 1:
            raise InvalidRequestError("A conversation takes one answer, so n must be 1.", param="n")
        given = self._given["messages"]
        messages = [
            each.to_message(index, given[index]) for index, each in enumerate(self.messages)
        ]
        messages = self._with_open_end(messages)
        needs = [
            Need(f"messages[{index}].content", "content")
            for index, message in enumerate(messages)
            if not message.is_plain and message.media
        ]
        if not all(self.tools):
            param = f"tools[{self.tools.index(None)}].type"
            needs.append(Need(param, problem=f"{param}: only function tools are supported"))
        logprobs = self.top_logprobs if self.logprobs else None
        request = self._chat_request(messages, self._tools(), logprobs, needs)
        if self.prediction:
            request = replace(request, prediction="".join(self.prediction.content))
        if not self.conversation:
            return Translated(request)
        items = [Item.of(item) for message in messages for item in split_items(message)]
        return Translated(request, Continuation(items, self.conversation, is_chat=True))

    def _tools(self) -> list[Tool]:
        return [each.function.to_tool() for each in self.tools if each]

    def _tool_output(self) -> Output:
        if not all(self.tools):  # the choice is then the upstream's to read
            return Output()
        return to_output(self._tools(), self.tool_choice, is_parallel=self.parallel_tool_calls)


@dataclass
class _Said:
    """What one choice has had so far."""

    calls: int = 0
    # Parts that another API signed travel in an envelope: in the id of the call that follows them,
    # which every client sends back, or else at the message's end.
    signed: list[Piece] = field(default_factory=list)
    is_signing: bool = False  # the open part is one of those


class ChatFormat(ChoicesFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    @cached_property
    def _said(self) -> defaultdict[int, _Said]:
        return defaultdict(_Said)

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [
            self._chunk([self._choice(Delta(i), role)])
            for i in range(self.reply.generation.choices)
        ]

    def _whole_text(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None} | self._fields(delta)
        for call in message.get("tool_calls", ()):
            del call["index"]
        if message["refusal"] or "tool_calls" in message:
            message["content"] = message["content"] or None
        return {"message": message}

    def _chunk_text(self, delta: Delta) -> Json:
        match delta:
            case Delta(pieces=[Piece("text", text, is_first=False, native=None)], stop_reason=None):
                return {"delta": {"content": text}}
        return {"delta": self._fields(delta)}

    def _fields(self, delta: Delta) -> Json:
        said = self._said[delta.index]
        more = []
        calls: defaultdict[int, list[Json]] = defaultdict(list)
        for piece in delta.pieces:
            own = fragment.fields if (fragment := piece.fragment_in(OPENAI)) else {}
            if piece.is_first:
                said.is_signing = (
                    piece.kind in ("reasoning", "opaque") and piece.native is not fragment
                )
            if piece.kind == "call":
                call = self._call(delta.index, said, piece, own)
                calls[said.calls - 1].append(call)
            elif piece.kind not in ("choice", "reply"):
                name = TEXT_FIELDS.get(piece.kind)
                more.append({name: piece.text} | own if name and piece.text else own)
                if said.is_signing and piece.kind != "message":
                    said.signed.append(piece)
        fields = more[0] | {} if len(more) == 1 else added_up(more, joins_text=True)
        if calls:
            fields["tool_calls"] = [added_up(each, joins_text=True) for each in calls.values()]
        if delta.stop_reason and (envelope := _envelope(said.signed)):
            detail = {"type": "reasoning.encrypted", "data": envelope, "index": 0}
            fields["reasoning_details"] = [detail]
        return fields

    def _call(self, choice: int, said: _Said, piece: Piece, own: Json) -> Json:
        call: Json = {"function": {"arguments": piece.text}}
        if piece.is_first:
            id_ = self.reply.named(ToolCall(piece.id or "", piece.name, ""), choice, said.calls).id
            envelope = _envelope(said.signed)
            if envelope and len(carrier := f"{id_}__{envelope}") <= MAX_ID_CHARACTERS:
                id_ = carrier
                said.signed = []
            said.calls += 1
            call["function"]["name"] = piece.name
            call = {"id": id_, "type": "function", **call}
        lay_over(call, own)
        if "custom" in call:
            del call["function"]
        return call | {"index": said.calls - 1}

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": spell_logprobs(delta.logprobs), "refusal": None}


def _envelope(pieces: list[Piece]) -> str:
    parts = (
        [each for each in to_message(pieces).parts if needs_envelope(each, OPENAI)]
        if pieces
        else []
    )
    return seal(parts) if parts else ""
