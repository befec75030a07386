"""Reads messages and tools in the JSON of OpenAI's chat API, which data files use as well."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from briskgate.chat.messages import Message, Part, Text, Thought, Tool, ToolCall
from briskgate.errors import InvalidRequestError
from briskgate.validation import Schema

MAX_TOOLS = 128
MAX_SCHEMA_CHARACTERS = 200_000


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
CallId = Annotated[str, Field(min_length=1, max_length=256)]
Texts = Annotated[list[str], text_parts("input_text", "output_text", "text")]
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
    type: FunctionType = "function"
    id: CallId
    function: CalledFunction


def _read_call(given: object) -> ToolCall:
    """A body can hold 100,000 calls, and so many live models would make long collections."""
    call = ChatToolCall.model_validate(given)
    return ToolCall(call.id, call.function.name, call.function.arguments)


Call = Annotated[ToolCall, PlainValidator(_read_call, json_schema_input_type=ChatToolCall)]


class ChatMessage(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"function_call": [], "audio": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[str] | None, text_parts("text")] = None
    name: str | None = Field(default=None, max_length=256)
    tool_calls: list[Call] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: CallId | None = None
    reasoning_content: OnlyText = ""
    reasoning: OnlyText = ""  # as vLLM and OpenRouter call it

    def to_message(self, index: int) -> Message:
        """`index` is its place in `messages`, for errors."""
        if self.content is None and self.role != "assistant":
            raise _missing(f"messages[{index}].content")
        if self.role == "tool" and not self.tool_call_id:
            raise _missing(f"messages[{index}].tool_call_id")

        parts: list[Part] = [Text(text) for text in self.content or [""]]
        if self.role == "assistant" and self.tool_calls:
            if parts == [Text("")]:  # clients send "" or null beside calls, and mean the same
                parts = []
            parts += self.tool_calls
        if self.role == "assistant" and (thought := self.reasoning_content or self.reasoning):
            parts.insert(0, Thought(thought))
        role = "system" if self.role == "developer" else self.role
        return Message(role, parts, self.name, self.tool_call_id if role == "tool" else None)


def _missing(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: Field required", param=param)
