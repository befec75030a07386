"""/v1/chat/completions on the wire."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from briskgate.api.choices import ChoicesFormat
from briskgate.api.items import text_parts
from briskgate.api.logprobs import spell_logprobs
from briskgate.api.schemas import (
    MAX_MESSAGES,
    MAX_TOP_LOGPROBS,
    ConversationId,
    GenerationBody,
    Schema,
    Truncation,
)
from briskgate.api.wire import Json
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import Delta
from briskgate.gateway.history.records import Item
from briskgate.gateway.request import Chat, Message, Request


def _join_parts(content: object) -> object:
    parts = text_parts(content, ("text",))
    return "\n".join(parts) if isinstance(parts, list) else parts


class ChatMessage(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "tool_calls": [[]],
        "function_call": [],
        "audio": [],
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        str | None, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, str]])
    ] = None
    name: str | None = Field(default=None, max_length=256)


class ChatBody(GenerationBody):
    unsupported: ClassVar[dict[str, list[Any]]] = GenerationBody.unsupported | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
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
    conversation: ConversationId | None = None
    truncation: Truncation = "auto"
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true.", param="top_logprobs")
        if self.conversation and self.n > 1:
            raise InvalidRequestError("A conversation takes one answer, so n must be 1.", param="n")
        messages = []
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                param = f"messages[{index}].content"
                raise InvalidRequestError(f"{param}: Field required", param=param)
            role = "system" if message.role == "developer" else message.role
            messages.append(Message(role, message.content or "", message.name))
        logprobs = self.top_logprobs if self.logprobs else None
        return self._request([Chat.of(messages)], logprobs, truncate=self.truncation == "auto")

    def to_items(self) -> list[Item]:
        return [Item(role=m.role, parts=[m.content or ""], name=m.name) for m in self.messages]


class ChatFormat(ChoicesFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(Delta(i, ""), role)]) for i in range(self.reply.choices)]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": spell_logprobs(delta), "refusal": None}
