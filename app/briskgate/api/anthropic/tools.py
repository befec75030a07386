"""The tools of a Messages request: those that it lists, and those that its chat finds or loses."""

from typing import Literal

from msgspec.structs import replace
from pydantic import Field, ValidationError

from briskgate.chat.messages import Json, Message, Opaque, Part, Text, Tool
from briskgate.chat.reading import MAX_TOOLS, Function, JsonSchema, ToolName
from briskgate.chat.writing import definitions
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Need, Output
from briskgate.validation import Options, Schema

CHANGES = ("tool_reference", "tool_addition", "tool_removal")


class ToolDefinition(Schema):
    type: str = Field(default="custom", pattern=r"^[\w.-]{1,64}$")  # any other is Anthropic's own
    name: ToolName = "unnamed"
    description: str = ""
    input_schema: JsonSchema = Field(default={})
    strict: bool = False
    defer_loading: bool = False

    def to_tool(self) -> Tool:
        if "name" not in self.model_fields_set:
            raise InvalidRequestError("tools: each needs a name.", param="tools")
        fields = self.model_dump(include={"name", "description", "strict"})
        return Function(**fields, parameters=self.input_schema).to_tool()


class ToolChoice(Options):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_output(self, toolbox: "Toolbox") -> Output | Need:
        offered = () if self.type == "none" else toolbox.offered
        names = [name for name in offered if name not in toolbox.removed]
        hosted = [each.name for each in toolbox.hosted]
        must_call = self.type in ("any", "tool")
        chosen = [name for name in names if self.type != "tool" or name == self.name]
        if must_call and not chosen:
            wanted = self.name[:128] if self.type == "tool" else "a tool"
            message = f"tool_choice: it requires {wanted}, which tools does not offer."
            if self.name in hosted or (hosted and self.type == "any"):
                message = f"tool_choice: it requires {wanted}, which only Anthropic's API runs."
                return Need("tool_choice", problem=message)
            raise InvalidRequestError(message, param="tool_choice")
        is_parallel = not (self.disable_parallel_tool_use or self.type == "tool")
        return (
            Output(callable=chosen, must_call=must_call, is_parallel=is_parallel)
            if chosen
            else Output()
        )


class Toolbox:
    """A deferred tool is on offer once a block names it. For a model of another API, that block
    becomes the tool's definition."""

    def __init__(self, listed: list[ToolDefinition]) -> None:
        self.hosted = [each for each in listed if each.type != "custom"]
        own = [each for each in listed if each.type == "custom"]
        self._defined = {each.name: each.to_tool() for each in own}
        if len(self._defined) < len(own):
            raise InvalidRequestError("tools: two have the same name.", param="tools")
        # If only Anthropic's own search could find the deferred ones, they are on offer at once.
        can_defer = not any(each.type.startswith("tool_search") for each in self.hosted)
        names = (each.name for each in own if not (can_defer and each.defer_loading))
        self.offered = {name: self._defined[name] for name in names}
        self.removed: set[str] = set()

    def follow(self, message: Message) -> Message:
        if message.is_plain:
            return message
        return replace(message, parts=list(map(self._follow, message.parts)))

    def _follow(self, part: Part) -> Part:
        """A change that is not understood stays as it is, for Anthropic's API alone."""
        if not (isinstance(part, Opaque) and part.kind in CHANGES and part.native):
            return part
        if not (tool := self._named_in(part.native.fields)):
            return part
        if part.kind == "tool_removal":
            self.removed.add(tool.name)
            return Text(f"The tool {tool.name} can no longer be called.", native=part.native)
        self.removed.discard(tool.name)
        if tool.name in self.offered:  # and a long definition is not repeated for each block
            return Text(f"The tool {tool.name} can be called.", native=part.native)
        if len(self.offered) == MAX_TOOLS:
            raise InvalidRequestError(f"A call may have {MAX_TOOLS:,} tools.", param="tools")
        self.offered[tool.name] = replace(tool, is_found=True)
        return Text(definitions([tool]), native=part.native)

    def _named_in(self, block: Json) -> Tool | None:
        match block:
            case {"tool_name": str(name)} | {"tool": {"type": "tool_reference", "name": str(name)}}:
                return self._defined.get(name)
            case {"tool": {"definition": given}}:
                try:
                    definition = ToolDefinition.model_validate(given)
                except ValidationError:
                    return None
                if definition.type == "custom":
                    return self._defined.setdefault(definition.name, definition.to_tool())
        return None
