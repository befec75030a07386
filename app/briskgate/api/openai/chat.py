"""/v1/chat/completions on the wire."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import Field

from briskgate.api.openai.chat_fields import ChatFields
from briskgate.api.openai.choices import ChoicesFormat
from briskgate.api.openai.fields import (
    MAX_MESSAGES,
    MAX_TOP_LOGPROBS,
    Translated,
)
from briskgate.api.openai.logprobs import spell_logprobs
from briskgate.api.openai.tools import to_output
from briskgate.api.wire import Json
from briskgate.chat.messages import Message, Tool
from briskgate.chat.reading import MAX_TOOLS, ChatMessage, ChatTool, text_parts
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import CallPiece, Delta
from briskgate.gateway.history.continuation import Continuation
from briskgate.gateway.history.records import Item, StoredCall, new_id
from briskgate.gateway.request import Output
from briskgate.validation import Schema


class Prediction(Schema):
    type: Literal["content"]
    content: Annotated[list[str], text_parts("text")]


class ChatBody(ChatFields):
    unsupported: ClassVar[dict[str, list[Any]]] = {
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
    tools: list[ChatTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    prediction: Prediction | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def translate(self) -> Translated:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true.", param="top_logprobs")
        if self.conversation and self.n > 1:
            raise InvalidRequestError("A conversation takes one answer, so n must be 1.", param="n")
        messages = [each.to_message(index) for index, each in enumerate(self.messages)]
        logprobs = self.top_logprobs if self.logprobs else None
        request = self._chat_request(self._with_open_end(messages), self._tools(), logprobs)
        if self.prediction:
            request = replace(request, prediction="".join(self.prediction.content))
        return Translated(request, self._continuation(messages) if self.conversation else None)

    def _continuation(self, messages: list[Message]) -> Continuation:
        items = []
        for each, message in zip(self.messages, messages, strict=True):
            content = message.content
            if thought := message.thought:
                items.append(Item.of_thought(new_id("rs"), thought))
            if content or not message.calls:
                items.append(
                    Item(
                        role=each.role, parts=[content], name=message.name, call_id=message.call_id
                    )
                )
            for call in message.calls:
                stored = StoredCall(call.id, call.name, call.arguments)
                items.append(Item(id=new_id("fc"), role="assistant", parts=[], call=stored))
        return Continuation(self._with_open_end(items), self.conversation, is_chat=True)

    def _tools(self) -> list[Tool]:
        return [each.function.to_tool() for each in self.tools]

    def _tool_output(self) -> Output:
        return to_output(self._tools(), self.tool_choice, is_parallel=self.parallel_tool_calls)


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
        return {"message": message}

    def _chunk_text(self, delta: Delta) -> Json:
        chunk: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            chunk["reasoning_content"] = delta.reasoning
        if delta.calls:
            chunk["tool_calls"] = [{"index": p.index} | self._call(delta, p) for p in delta.calls]
        return {"delta": chunk}

    def _call(self, delta: Delta, piece: CallPiece) -> Json:
        if not piece.name:
            return {"function": {"arguments": piece.arguments}}
        return {
            "id": self.reply.call_id(delta.index, piece),
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": spell_logprobs(delta), "refusal": None}
