"""The tools of the Responses API. A model is offered each that the client runs, as a function."""

import operator
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import ConfigDict, Field, PlainValidator

from briskgate.chat.items import BUILT_IN, STRING, qualified
from briskgate.chat.messages import RESPONSES, Json, Message, Opaque, Tool, fields_in
from briskgate.chat.reading import MAX_TOOLS, Function, JsonSchema, ToolName, schema_text
from briskgate.validation import Schema

MAX_NAMESPACE_TEXT = 2000  # characters, since each member repeats it


class FunctionTool(Function):
    defer_loading: bool = Field(default=False, exclude_if=operator.not_)

    def to_tools(self) -> list[Tool]:
        return [replace(self.to_tool(), is_found=self.defer_loading)]


class CustomTool(Schema):
    """It takes one text, in place of arguments."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: dict[str, str] | None = None

    def to_tools(self) -> list[Tool]:
        description = self.description
        if grammar := (self.format or {}).get("definition"):
            description += f"\n\n`input` must follow this grammar:\n{grammar}"
        parameters = _parameters({"input": STRING}, ["input"])
        return [Tool(self.name, description, parameters, is_strict=False, kind="custom_tool")]


class ToolSearch(Schema):
    """The client looks for more tools, and sends their definitions as its result."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str = BUILT_IN["tool_search"].description
    parameters: JsonSchema = Field(default={"properties": BUILT_IN["tool_search"].properties})

    def to_tools(self) -> list[Tool]:
        function = Function(
            name=self.type, description=self.description, parameters=self.parameters
        )
        return [replace(function.to_tool(), kind=self.type)]


class OtherTool(Schema):
    """One of BUILT_IN, or one that OpenAI itself would run."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]  # it may go into a header

    def to_tools(self) -> list[Tool]:
        is_in_container = "container" in str((self.model_extra or {}).get("environment"))
        is_hosted = is_in_container or self.type == "tool_search"
        return [
            Tool(kind, each.description, _parameters(each.properties, each.required), False, kind)
            for kind, each in BUILT_IN.items()
            if kind == self.type and not is_hosted
        ]


def _read_member(given: object) -> FunctionTool | CustomTool:
    is_custom = isinstance(given, dict) and given.get("type") == "custom"
    return CustomTool.model_validate(given) if is_custom else FunctionTool.model_validate(given)


class Namespace(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[
        Annotated[
            Any, PlainValidator(_read_member, json_schema_input_type=FunctionTool | CustomTool)
        ]
    ] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def to_tools(self) -> list[Tool]:
        return [
            replace(
                tool,
                name=qualified(self.name, tool.name),
                namespace=self.name,
                description=f"{self.description[:MAX_NAMESPACE_TEXT]}\n\n{tool.description}".strip(),
            )
            for member in self.tools
            for tool in member.to_tools()
        ]


AnyTool = FunctionTool | CustomTool | Namespace | ToolSearch | OtherTool


def _read_tool(given: object) -> AnyTool:
    """A union would put its own branch names into the paths of errors."""
    kind = given.get("type") if isinstance(given, dict) else None
    if kind in (None, "function", "custom"):
        return _read_member(given)
    if kind == "tool_search" and isinstance(given, dict) and given.get("execution") == "client":
        return ToolSearch.model_validate(given)
    return (
        Namespace.model_validate(given) if kind == "namespace" else OtherTool.model_validate(given)
    )


ResponseTool = Annotated[AnyTool, PlainValidator(_read_tool, json_schema_input_type=AnyTool)]


class ToolList(Schema):
    """An item that brings tools."""

    tools: list[ResponseTool] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def to_tools(self) -> list[Tool]:
        return [tool for each in self.tools for tool in each.to_tools()]


def tools_in(messages: Iterable[Message]) -> Iterator[Tool]:
    """Those that items bring. A search's result shows its own, so only the others are listed."""
    for message in messages:
        first = message.parts[0] if message.parts else None
        is_added = isinstance(first, Opaque) and first.kind == "additional_tools"
        if first and (is_added or message.call_kind == "tool_search"):
            fields = fields_in(RESPONSES, first.native if is_added else message.native)
            for tool in ToolList.model_validate(fields).to_tools():
                yield replace(tool, is_found=not is_added)


def _parameters(properties: Json, required: list[str]) -> str:
    return schema_text({"type": "object", "properties": properties, "required": required})
