"""Reads messages and tools in the JSON of OpenAI's chat API, which data files use as well."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from briskgate.chat.envelopes import PREFIX, Sealed, unseal
from briskgate.chat.messages import (
    OPENAI,
    UNKNOWN_ISSUER,
    Json,
    Media,
    Message,
    Native,
    Opaque,
    Part,
    Reasoning,
    Refusal,
    Role,
    Text,
    Tool,
    ToolCall,
)
from briskgate.errors import InvalidRequestError
from briskgate.validation import Schema

MAX_TOOLS = 2048  # on offer. A few MCP servers bring hundreds
MAX_CALLS = 128  # of one message
MAX_SCHEMA_CHARACTERS = 200_000
MAX_ID_CHARACTERS = 8192  # of a call. Some upstreams sign theirs, and ours may hold an envelope
ENVELOPE_IN_ID = f"__{PREFIX}"
OPAQUE_FIELDS = ("function_call", "audio")  # of a message
SIGNED_FIELDS = ("extra_content", "reasoning_details")  # Gemini's and OpenRouter's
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
CallId = Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARACTERS)]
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


class _Call(NamedTuple):
    call: ToolCall
    sealed: list[Sealed]  # the parts before it that its id carried


def native_of(fields: Mapping[str, object]) -> Native | None:
    is_signed = any(name in fields for name in SIGNED_FIELDS)
    return Native.of(OPENAI, fields, UNKNOWN_ISSUER if is_signed else None)


def read_part(part: object) -> Part:
    """One of a kind that is not known, or that is not in its usual shape, is kept as it is."""
    if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str)):
        raise ValueError("a part should be an object with a type")
    others = {name: value for name, value in part.items() if name not in ("type", kind)}
    native = Native.of(OPENAI, others)
    match kind, part.get(kind):
        case "text", str(text):
            return Text(text, native=native)
        case "text", _:
            raise ValueError("a text part needs a string in `text`")
        case "refusal", str(text):
            return Refusal(text, native=native)
        case "image_url", {"url": str(url), **rest} if _has_only(rest, "detail"):
            return Media("image", url, detail=str(rest.get("detail") or ""), native=native)
        case "input_audio", {"data": str(data), "format": str(form), **rest} if not rest:
            return Media("audio", f"data:audio/{form};base64,{data}", native=native)
        case "file", dict(file) if _has_only(file, "file_data", "file_id", "filename"):
            texts = (file.get(name) or "" for name in ("file_data", "file_id", "filename"))
            return Media("document", *texts, native=native)
    return Opaque(kind[:50], native=Native.of(OPENAI, part))


def _has_only(fields: Mapping[Any, Any], *names: str) -> bool:
    return all(name in names and isinstance(value, str | None) for name, value in fields.items())


def _read_parts(content: object) -> list[Part]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list):
        raise ValueError("Input should be a valid string, or a list of text parts")
    return list(map(read_part, content))


def _read_call(given: Any) -> _Call:
    """A body can hold 100,000 calls, and so many live models would make long collections."""
    if isinstance(given, dict) and isinstance(custom := given.get("custom"), dict):
        arguments = json.dumps({"input": custom.get("input")})
        given = given | {"function": {"name": custom.get("name"), "arguments": arguments}}
    call = ChatToolCall.model_validate(given)
    fields = _unknown(given, ChatToolCall)
    if call.type != "function":
        fields["type"] = call.type
    if within := _unknown(given["function"], CalledFunction):
        fields["function"] = within
    id_, mark, envelope = call.id.partition(ENVELOPE_IN_ID)
    read = ToolCall(id_, call.function.name, call.function.arguments, native=native_of(fields))
    return _Call(read, unseal(PREFIX + envelope) if mark else [])


def _read_details(given: Any) -> list[Sealed]:
    """Those of ours, which have what no call's id could carry."""
    entries = given if isinstance(given, list) else ()
    return [part for each in entries if isinstance(each, dict) for part in unseal(each.get("data"))]


Call = Annotated[_Call, PlainValidator(_read_call, json_schema_input_type=ChatToolCall)]
Parts = Annotated[Any, PlainValidator(_read_parts, json_schema_input_type=str | list[Json])]
Details = Annotated[Any, PlainValidator(_read_details, json_schema_input_type=list[Json])]


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts | None = None
    name: str | None = Field(default=None, max_length=256)
    tool_calls: list[Call] = Field(default_factory=list, max_length=MAX_CALLS, fail_fast=True)
    tool_call_id: CallId | None = None
    reasoning_content: OnlyText = ""
    reasoning: OnlyText = ""  # as vLLM and OpenRouter call it
    reasoning_details: Details = ()

    def to_message(self, index: int, given: Json) -> Message:
        """`index` is its place in `messages`, for errors. `given` is what it was read from."""
        if self.content is None and self.role != "assistant":
            raise _missing(f"messages[{index}].content")
        if self.role == "tool" and not self.tool_call_id:
            raise _missing(f"messages[{index}].tool_call_id")
        role = ROLES[self.role]
        parts: list[Part] = self.content or []
        if len(given) == 2 and role == self.role and isinstance(given.get("content"), str):
            return Message(role, parts)

        fields = _unknown(given, ChatMessage)
        if self.content is None:
            fields["content"] = None
        opaque = {name: {name: fields.pop(name)} for name in OPAQUE_FIELDS if name in fields}
        if self.role == "function":
            opaque["function"] = {"role": "function"}
        parts += [Opaque(kind, native=Native.of(OPENAI, each)) for kind, each in opaque.items()]
        if role == "assistant":
            if isinstance(fields.get("refusal"), str):
                parts.append(Refusal(fields.pop("refusal")))
            parts = self._assistants_parts(parts, given)
        return Message(
            role,
            parts,
            self.name,
            call_id=(self.tool_call_id or "").partition(ENVELOPE_IN_ID)[0] or None,
            is_developers=self.role == "developer",
            is_list=isinstance(given.get("content"), list),
            native=native_of(fields),
        )

    def _assistants_parts(self, said: list[Part], given: Json) -> list[Part]:
        """Reasoning goes first, wherever it was carried."""
        if self.tool_calls and said == [Text("")]:  # clients send "" or null, and mean the same
            said = []
        parts = [*said, *self.reasoning_details]
        for call, sealed in self.tool_calls:
            parts += [*sealed, call]
        if any(isinstance(part, Reasoning) for part in parts):
            return sorted(parts, key=lambda part: not isinstance(part, Reasoning))

        names = ("reasoning",) if self.reasoning_details else ("reasoning", "reasoning_details")
        fields = {name: given[name] for name in names if given.get(name) is not None}
        if given.get("reasoning_content") == "":  # which some upstreams demand
            fields["reasoning_content"] = ""
        elif self.reasoning and not self.reasoning_content:
            fields["reasoning_content"] = None
        text = self.reasoning_content or self.reasoning
        return [Reasoning(text, native=native_of(fields)), *parts] if text or fields else parts


def text_refusal(messages: Iterable[Message], param: str) -> InvalidRequestError | None:
    """For the first part that only an upstream could read, which the client put at `param`."""
    for message in messages:
        for part in message.media:
            if part.kind in OPAQUE_FIELDS and isinstance(part, Opaque):
                param = part.kind
            problem = f"{param}: only text parts are supported by this model, not {part.kind}."
            return InvalidRequestError(problem, param=param, code="unsupported_parameter")
    return None


def _unknown(given: dict[str, Any], schema: type[Schema]) -> dict[str, Any]:
    known = schema.__pydantic_fields__
    return {name: value for name, value in given.items() if name not in known and value is not None}


def _missing(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: Field required", param=param)
