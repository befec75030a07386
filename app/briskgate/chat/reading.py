"""Reads messages and tools in the JSON of OpenAI's chat API, which data files use as well."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from briskgate.chat.messages import (
    Media,
    Message,
    Part,
    Role,
    Text,
    Thought,
    Tool,
    ToolCall,
    to_json,
)
from briskgate.errors import InvalidRequestError
from briskgate.validation import Schema

MAX_TOOLS = 128
MAX_SCHEMA_CHARACTERS = 200_000
UNREADABLE_FIELDS = ("function_call", "audio")  # of a message, but for an upstream
ROLES: dict[str, Role] = {
    **{role: role for role in get_args(Role)},
    "developer": "system",
    "function": "tool",
}


def schema_text(schema: dict[str, Any]) -> str:
    return json.dumps(schema, ensure_ascii=False, allow_nan=False)


def text_parts(*kinds: str) -> BeforeValidator:
    """Reads a string, or a list of text parts of these types, as a list of strings."""

    def read(content: object) -> object:
        if not isinstance(content, list):
            if not isinstance(content, str):
                raise ValueError("Input should be a valid string, or a list of text parts")
            return [content]
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind not in kinds:
                raise ValueError(f"only text parts are supported, not {str(kind)[:50]}")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs a string in `text`")
        return [part["text"] for part in content]

    return BeforeValidator(read, json_schema_input_type=str | list[dict[str, str]])


def _within_limit(schema: dict[str, Any]) -> dict[str, Any]:
    if len(schema_text(schema)) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"a schema may have {MAX_SCHEMA_CHARACTERS:,} characters")
    return schema


def _only_functions(kind: object) -> object:
    if kind != "function":
        raise ValueError(f"only function tools are supported, not {str(kind)[:50]}")
    return kind


JsonSchema = Annotated[dict[str, Any], AfterValidator(_within_limit)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]  # needs no escape in JSON
CallId = Annotated[str, Field(min_length=1, max_length=8192)]  # some upstreams sign theirs
OnlyText = Annotated[str, BeforeValidator(lambda given: given if isinstance(given, str) else "")]
FunctionType = Annotated[Literal["function"], BeforeValidator(_only_functions)]


class Function(Schema):
    type: FunctionType = "function"
    name: ToolName
    description: str = ""
    parameters: JsonSchema = Field(default={})
    strict: bool = False

    def to_tool(self) -> Tool:
        parameters: dict[str, Any] = {"type": "object"} | (self.parameters or {"properties": {}})
        if parameters["type"] != "object":
            raise InvalidRequestError(
                f"The parameters of {self.name} must have the type object.", param="tools"
            )
        return Tool(self.name, self.description, schema_text(parameters), self.strict)


class ChatTool(Schema):
    type: FunctionType = "function"
    function: Function


class CalledFunction(Schema):
    name: ToolName
    arguments: str = ""


class ChatToolCall(Schema):
    type: str = "function"
    id: CallId
    function: CalledFunction


def _read_call(given: Any) -> ToolCall:
    """A body can hold 100,000 calls, and so many live models would make long collections."""
    if isinstance(given, dict) and isinstance(custom := given.get("custom"), dict):
        given = given | {"function": {"name": custom.get("name")}}
    call = ChatToolCall.model_validate(given)
    written = _unknown(given, ChatToolCall)
    if call.type != "function":
        written["type"] = call.type
    if within := _unknown(given["function"], CalledFunction):
        written["function"] = within
    return ToolCall(call.id, call.function.name, call.function.arguments, to_json(written))


def _read_parts(content: object) -> list[Text | Media]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list):
        raise ValueError("Input should be a valid string, or a list of text parts")
    parts: list[Text | Media] = []
    for part in content:
        if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str)):
            raise ValueError("a part should be an object with a type")
        if kind == "text" and not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
        parts.append(Text(part["text"]) if kind == "text" else Media(kind[:50]))
    return parts


Call = Annotated[ToolCall, PlainValidator(_read_call, json_schema_input_type=ChatToolCall)]
Parts = Annotated[
    list[Text | Media],
    PlainValidator(_read_parts, json_schema_input_type=str | list[dict[str, Any]]),
]


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts | None = None
    name: str | None = Field(default=None, max_length=256)
    tool_calls: list[Call] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: CallId | None = None
    reasoning_content: OnlyText = ""
    reasoning: OnlyText = ""  # as vLLM and OpenRouter call it

    def to_message(self, index: int, given: dict[str, Any]) -> Message:
        """`index` is its place in `messages`, for errors. `given` is what it was read from."""
        if self.content is None and self.role != "assistant":
            raise _missing(f"messages[{index}].content")
        if self.role == "tool" and not self.tool_call_id:
            raise _missing(f"messages[{index}].tool_call_id")
        role = ROLES[self.role]
        parts: list[Part] = list(self.content or [Text("")])
        if len(given) == 2 and role == self.role and isinstance(given.get("content"), str):
            return Message(role, parts)

        if role == "assistant" and self.tool_calls:
            if parts == [Text("")]:  # clients send "" or null beside calls, and mean the same
                parts = []
            parts += self.tool_calls
        if role == "assistant" and (thought := self.reasoning_content or self.reasoning):
            parts.insert(0, Thought(thought))
        parts += [Media(name) for name in UNREADABLE_FIELDS if given.get(name) is not None]
        if self.role == "function":
            parts.append(Media("function"))
        call_id = self.tool_call_id if role == "tool" else None
        return Message(role, parts, self.name, call_id, written=to_json(self._written(given)))

    def _written(self, given: dict[str, Any]) -> dict[str, Any]:
        written = _unknown(given, ChatMessage)
        if self.role != ROLES[self.role]:
            written["role"] = self.role
        if not isinstance(given.get("content"), str):
            written["content"] = given.get("content")
        if given.get("reasoning_content") == "":  # which some upstreams demand
            written["reasoning_content"] = ""
        if given.get("reasoning") is not None:
            written["reasoning"] = given["reasoning"]
            if not self.reasoning_content:
                written.setdefault("reasoning_content", None)
        return written


def require_text(messages: Iterable[Message], *, by_index: bool = False) -> None:
    """Raises InvalidRequestError for the first thing that only an upstream could read."""
    for index, message in enumerate(messages):
        for kind in message.media:
            param = f"messages[{index}].content" if by_index else "messages"
            problem = f"{param}: only text parts are supported, not {kind}"
            if kind in UNREADABLE_FIELDS:
                param = kind
                problem = f"{kind} is not supported."
            raise InvalidRequestError(problem, param=param, code="unsupported_parameter")


def _unknown(given: dict[str, Any], schema: type[Schema]) -> dict[str, Any]:
    known = schema.__pydantic_fields__
    return {name: value for name, value in given.items() if name not in known and value is not None}


def _missing(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: Field required", param=param)
