"""The one request type that every API is translated to."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Literal, Self

import msgspec


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: str  # a JSON Schema, as JSON
    is_strict: bool


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON, unless it was cut short


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    calls: list[ToolCall] = []
    call_id: str | None = None  # of the call that a tool's message answers

    @property
    def text(self) -> str:
        """All that it adds to a prompt, less the framing."""
        return "".join([self.content, *(call.name + call.arguments for call in self.calls)])


class Chat(msgspec.Struct, frozen=True):
    messages: list[Message]  # the turns
    system: list[Message] = []
    tools: list[Tool] = []

    @classmethod
    def of(cls, messages: list[Message], tools: Sequence[Tool] = ()) -> Self:
        """The system messages that lead are its system prompt."""
        system = list(takewhile(lambda message: message.role == "system", messages))
        return cls(messages[len(system) :], system, list(tools))


Prompt = Chat | str | list[int]


def guess_tokens(prompt: Prompt) -> int:
    """Without a tokenizer: four bytes each, which is near for English and low for code."""
    if isinstance(prompt, Chat):
        tools = sum(guess_tokens(tool.description + tool.parameters) for tool in prompt.tools)
        return tools + sum(guess_tokens(each.text) + 5 for each in prompt.system + prompt.messages)
    return -(-len(prompt.encode()) // 4) if isinstance(prompt, str) else len(prompt)


class Output(msgspec.Struct, frozen=True, kw_only=True):
    """What a reply may be. By default, any text."""

    schema: str | None = None  # a JSON Schema, as JSON
    is_strict: bool = False  # for upstreams; workers always are
    schema_field: str = ""  # where the request had it, for errors
    callable: list[str] = []  # the names of tools
    must_call: bool = False
    is_parallel: bool = True

    @property
    def is_constrained(self) -> bool:
        """It cannot be free text."""
        return bool(self.schema) or self.must_call


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """All that decides a reply, and nothing else: the whole of it is the response cache's key."""

    prompts: list[Prompt]
    n: int = 1  # choices per prompt
    max_tokens: int | None = None
    stop: list[str] = []
    seed: int | None = None
    echo: bool = False
    truncate: bool = False  # a chat over its budget loses old turns, and is not refused
    output: Output = Output()
    early_stop: dict[str, Any] = {}  # rules that replace the model's defaults; None is off
    sampling: dict[str, Any] = {}  # fields of Sampling that replace the model's defaults
    prediction: str | None = None  # of the reply. It decides only the counts in the usage

    @property
    def tools(self) -> list[Tool]:
        return self.prompts[0].tools if isinstance(self.prompts[0], Chat) else []


class CachePolicy(msgspec.Struct, frozen=True):
    read: bool = True
    write: bool = True
