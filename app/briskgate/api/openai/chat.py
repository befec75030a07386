"""/v1/chat/completions on the wire."""

import json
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
from briskgate.api.wire import Json
from briskgate.chat.messages import Message, Tool
from briskgate.chat.reading import MAX_TOOLS, ChatMessage, ChatTool, text_parts
from briskgate.chat.writing import lay_over
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import CallPiece, Delta
from briskgate.gateway.history.continuation import Continuation
from briskgate.gateway.history.records import Item, StoredCall, new_id, with_written
from briskgate.gateway.request import Output
from briskgate.validation import Schema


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
        logprobs = self.top_logprobs if self.logprobs else None
        request = self._chat_request(self._with_open_end(messages), self._tools(), logprobs)
        if self.prediction:
            request = replace(request, prediction="".join(self.prediction.content))
        continuation = self._continuation(messages) if self.conversation else None
        return Translated(
            request, continuation, self._local_refusal(messages) or self._tool_refusal()
        )

    def _continuation(self, messages: list[Message]) -> Continuation:
        pairs = zip(self.messages, messages, strict=True)
        items = [item for given, message in pairs for item in _to_items(message, given.role)]
        return Continuation(self._with_open_end(items), self.conversation, is_chat=True)

    def _tools(self) -> list[Tool]:
        return [each.function.to_tool() for each in self.tools if each]

    def _tool_refusal(self) -> InvalidRequestError | None:
        if all(self.tools):
            return None
        param = f"tools[{self.tools.index(None)}].type"
        return InvalidRequestError(f"{param}: only function tools are supported", param=param)

    def _tool_output(self) -> Output:
        if not all(self.tools):  # the choice is then the upstream's to read
            return Output()
        return to_output(self._tools(), self.tool_choice, is_parallel=self.parallel_tool_calls)


def _to_items(message: Message, given_role: str) -> list[Item]:
    items = [Item.of_thought(new_id("rs"), message.thought)] if message.thought else []
    if message.content or message.media or not message.calls:
        items.append(
            Item(
                role="developer" if given_role == "developer" else message.role,
                parts=[message.content],
                name=message.name,
                call_id=message.call_id,
                media=message.media,
            )
        )
    for call in message.calls:
        stored = StoredCall(call.id, call.name, call.arguments, written=call.written)
        items.append(Item(id=new_id("fc"), role="assistant", parts=[], call=stored))

    written = json.loads(message.written or "{}")
    if all(part.keys() == {"type", "text"} for part in written.get("content") or ()):
        written.pop("content", None)  # the item has all of it
    if written == {"role": "developer"}:
        written = {}
    return with_written(items, written)


class ChatFormat(ChoicesFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(Delta(i, ""), role)]) for i in range(self.reply.choices)]

    def _whole_text(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            calls = [self._call(delta, piece) for piece in delta.calls]
            message |= {"content": delta.text or None, "tool_calls": calls}
        if delta.extras:
            message |= delta.extras.message
            if message["refusal"]:
                message["content"] = delta.text or None
        return {"message": message}

    def _chunk_text(self, delta: Delta) -> Json:
        chunk: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            chunk["reasoning_content"] = delta.reasoning
        if delta.calls:
            chunk["tool_calls"] = [{"index": p.index} | self._call(delta, p) for p in delta.calls]
        return {"delta": chunk | delta.extras.message if delta.extras else chunk}

    def _call(self, delta: Delta, piece: CallPiece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.name:
            call["function"]["name"] = piece.name
            call = {"id": self.reply.call_id(delta.index, piece), "type": "function", **call}
        if piece.extra:
            lay_over(call, piece.extra)
            if "custom" in call:
                del call["function"]
        return call

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": spell_logprobs(delta), "refusal": None}
