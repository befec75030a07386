"""/v1/chat/completions on the wire."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import astuple, replace
from pydantic import BeforeValidator, Field

from briskgate.api.openai.choices import ChoicesFormat
from briskgate.api.openai.fields import (
    MAX_MESSAGES,
    MAX_TOP_LOGPROBS,
    ConversationId,
    GenerationBody,
    Truncation,
)
from briskgate.api.openai.items import text_parts
from briskgate.api.openai.logprobs import spell_logprobs
from briskgate.api.openai.tools import (
    MAX_TOOLS,
    CallId,
    ChatTool,
    ToolChoice,
    ToolName,
    Typed,
    to_output,
)
from briskgate.api.wire import Json
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import CallPiece, Delta
from briskgate.gateway.history.records import Item, new_id
from briskgate.gateway.request import Chat, Message, Output, Request, Tool, ToolCall
from briskgate.validation import Schema


def _joined_text(separator: str) -> BeforeValidator:
    """Takes a string, or a list of text parts."""

    def join(content: object) -> object:
        parts = text_parts(content, ("text",))
        return separator.join(parts) if isinstance(parts, list) else parts

    return BeforeValidator(join, json_schema_input_type=str | list[dict[str, str]])


class CalledFunction(Schema):
    name: ToolName
    arguments: str = ""


class ChatToolCall(Typed):
    id: CallId
    function: CalledFunction


class ChatMessage(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"function_call": [], "audio": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, _joined_text("\n")] = None
    name: str | None = Field(default=None, max_length=256)
    tool_calls: list[ChatToolCall] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_call_id: CallId | None = None

    def to_message(self, index: int) -> Message:
        is_tool, is_assistant = self.role == "tool", self.role == "assistant"
        lacks = {
            "content": self.content is None and not is_assistant,
            "tool_call_id": is_tool and not self.tool_call_id,
        }
        for param in (f"messages[{index}].{field}" for field in lacks if lacks[field]):
            raise InvalidRequestError(f"{param}: Field required", param=param)
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        return Message(
            "system" if self.role == "developer" else self.role,
            self.content or "",
            self.name,
            calls if is_assistant else [],
            self.tool_call_id if is_tool else None,
        )


class Prediction(Schema):
    type: Literal["content"]
    content: Annotated[str, _joined_text("")]


class ChatBody(GenerationBody):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "moderation": [],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "web_search_options": [],
        "store": [False],
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[ChatTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    conversation: ConversationId | None = None
    truncation: Truncation = "auto"
    prediction: Prediction | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true.", param="top_logprobs")
        if self.conversation and self.n > 1:
            raise InvalidRequestError("A conversation takes one answer, so n must be 1.", param="n")
        messages = [each.to_message(index) for index, each in enumerate(self.messages)]
        chat = Chat.of(messages, () if self.tool_choice == "none" else self._tools())
        logprobs = self.top_logprobs if self.logprobs else None
        request = self._request([chat], logprobs, truncate=self.truncation == "auto")
        return replace(request, prediction=self.prediction.content) if self.prediction else request

    def to_items(self) -> list[Item]:
        items = []
        for index, each in enumerate(self.messages):
            _, content, name, calls, call_id = astuple(each.to_message(index))
            if content or not calls:
                items.append(Item(role=each.role, parts=[content], name=name, call_id=call_id))
            items += [Item(id=new_id("fc"), role="assistant", parts=[], call=c) for c in calls]
        return items

    def _tools(self) -> list[Tool]:
        return [each.function.to_tool() for each in self.tools]

    def _tool_output(self) -> Output:
        return to_output(self._tools(), self.tool_choice, is_parallel=self.parallel_tool_calls)


class ChatFormat(ChoicesFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(Delta(i, ""), role)]) for i in range(self.reply.choices)]

    def _whole_text(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.calls:
            calls = [self._call(delta, piece) for piece in delta.calls]
            message |= {"content": delta.text or None, "tool_calls": calls}
        return {"message": message}

    def _chunk_text(self, delta: Delta) -> Json:
        chunk: Json = {"content": delta.text} if delta.text else {}
        if delta.calls:
            chunk["tool_calls"] = [{"index": p.index} | self._call(delta, p) for p in delta.calls]
        return {"delta": chunk}

    def _call(self, delta: Delta, piece: CallPiece) -> Json:
        if not piece.name:
            return {"function": {"arguments": piece.arguments}}
        return {
            "id": self.reply.part_id("call", delta.index, piece.index),
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": spell_logprobs(delta), "refusal": None}
