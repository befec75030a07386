"""The one request type that every API is translated to."""

from itertools import takewhile
from typing import Any, Literal, Self

import msgspec


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None


class Chat(msgspec.Struct, frozen=True):
    messages: list[Message]  # the turns
    system: list[Message] = []

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        """The system messages that lead are its system prompt."""
        system = list(takewhile(lambda message: message.role == "system", messages))
        return cls(messages[len(system) :], system)


Prompt = Chat | str | list[int]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides a reply, and nothing else: the whole of it is the response cache's key."""

    prompts: list[Prompt]
    n: int = 1  # choices per prompt
    max_tokens: int | None = None
    stop: list[str] = []
    seed: int | None = None
    echo: bool = False
    truncate: bool = False  # a chat over its budget loses old turns, and is not refused
    sampling: dict[str, Any] = {}  # fields of Sampling that replace the model's defaults


class CachePolicy(msgspec.Struct, frozen=True):
    read: bool = True
    write: bool = True
