"""/v1/chat/completions on the wire."""

from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field

from briskgate.api.schemas import MAX_TOP_LOGPROBS, GenerationBody, Schema
from briskgate.api.wire import Json, WireFormat, token_text
from briskgate.errors import InvalidRequestError
from briskgate.gateway.events import Candidate, Delta
from briskgate.gateway.request import Chat, Message, Request

MAX_MESSAGES = 8192


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"only text parts are supported, not {str(kind)[:50]}")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
    return "\n".join(part["text"] for part in content)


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
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true.", param="top_logprobs")
        messages = []
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                param = f"messages[{index}].content"
                raise InvalidRequestError(f"{param}: Field required", param=param)
            role = "system" if message.role == "developer" else message.role
            messages.append(Message(role, message.content or "", message.name))
        return self._request([Chat(messages)], self.top_logprobs if self.logprobs else None)


class ChatFormat(WireFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(Delta(i, ""), role)]) for i in range(self.reply.choices)]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            _Logprob(*_spell(e.chosen), [_Top(*_spell(c)) for c in e.top]) for e in delta.logprobs
        ]
        return {"content": content, "refusal": None}


class _Top(msgspec.Struct, gc=False):
    """Not a dict, since a long reply has a million of these."""

    token: str
    bytes: tuple[int, ...]
    logprob: float


class _Logprob(_Top):
    top_logprobs: list[_Top]


def _spell(candidate: Candidate) -> tuple[str, tuple[int, ...], float]:
    return *_spell_piece(candidate.piece), candidate.logprob


@lru_cache(maxsize=2**14)
def _spell_piece(piece: bytes) -> tuple[str, tuple[int, ...]]:
    return token_text(piece), tuple(piece)
