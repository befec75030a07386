"""`tools` and `tool_choice`. Chat nests under `function` what Responses has flat."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from briskgate.api.openai.formats import JsonSchema, as_text
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Output, Tool
from briskgate.validation import Schema

MAX_TOOLS = 128
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]  # needs no escape in JSON
CallId = Annotated[str, Field(min_length=1, max_length=256)]


def _only_functions(kind: object) -> object:
    if kind != "function":
        raise ValueError(f"only function tools are supported, not {str(kind)[:50]}")
    return kind


ToolChoice = Annotated[Any, WithJsonSchema({"type": ["string", "object"]})]  # see to_output
FunctionType = Annotated[Literal["function"], BeforeValidator(_only_functions)]


class Typed(Schema):
    type: FunctionType = "function"


class Function(Typed):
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
        return Tool(self.name, self.description, as_text(parameters), self.strict)


class ChatTool(Typed):
    function: Function


def to_output(tools: list[Tool], choice: object, *, is_parallel: bool) -> Output:
    names = [tool.name for tool in tools]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidRequestError(f"Two tools are called {repeated[0]}.", param="tools")
    mode, chosen = (choice, names) if isinstance(choice, str) else _read_choice(choice)
    if mode not in ("none", "auto", "required", "named"):
        raise _bad_choice("It should be none, auto, required, or name a function.")
    if unknown := [name for name in chosen if name not in names]:
        raise _bad_choice(f"{str(unknown[0])[:128]} is not in tools.")
    if (must_call := mode in ("required", "named")) and not chosen:
        raise _bad_choice("It requires a call, and there are no tools.")
    if mode == "none" or not chosen:
        return Output()
    return Output(callable=chosen, must_call=must_call, is_parallel=is_parallel and mode != "named")


def _read_choice(choice: Any) -> tuple[object, list[Any]]:
    def name(reference: Any) -> object:
        return reference.get("function", reference)["name"]

    try:
        if choice["type"] == "allowed_tools":
            allowed = choice.get("allowed_tools", choice)
            return allowed["mode"], list(map(name, allowed["tools"]))
        return ("named", [name(choice)]) if choice["type"] == "function" else (None, [])
    except (KeyError, TypeError, AttributeError):
        return None, []


def _bad_choice(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice: {problem}", param="tool_choice")
