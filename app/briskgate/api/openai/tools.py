"""`tool_choice`. Chat nests under `function` what Responses has flat."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import WithJsonSchema

from briskgate.api.openai.client_tools import qualified
from briskgate.chat.messages import Tool
from briskgate.chat.reading import MAX_TOOLS
from briskgate.chat.writing import strict_tool_json
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Output

ToolChoice = Annotated[Any, WithJsonSchema({"type": ["string", "object"]})]  # see to_output


def to_output(
    tools: list[Tool], choice: object, hosted: Sequence[str] = (), *, is_parallel: bool
) -> Output:
    """`hosted` are the types of the tools that have been left out."""
    if not tools and choice in ("none", "auto"):
        return Output()
    names = [tool.name for tool in tools]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidRequestError(f"Two tools are called {repeated[0]}.", param="tools")
    mode, chosen = (choice, names) if isinstance(choice, str) else _read_choice(choice)
    if mode not in ("none", "auto", "required", "named"):
        raise _bad_choice("It should be none, auto, required, or name a function.")
    if mode == "named" and chosen[0] in hosted and chosen[0] not in names:
        raise _bad_choice(f"{chosen[0]} is a tool that only OpenAI's own servers can run.")
    chosen = [name for name in chosen if name not in hosted or name in names]
    if len(chosen) > MAX_TOOLS:
        raise _bad_choice(f"It may name {MAX_TOOLS} tools.")
    if unknown := [name for name in chosen if name not in names]:
        raise _bad_choice(f"{str(unknown[0])[:128]} is not in tools.")
    if (must_call := mode in ("required", "named")) and not chosen:
        raise _bad_choice("It requires a call, and there is no tool that can be offered.")
    if mode == "none" or not chosen:
        return Output()
    return Output(callable=chosen, must_call=must_call, is_parallel=is_parallel and mode != "named")


def as_chat_fields(tools: list[Tool], output: Output) -> dict[str, Any]:
    """All the tools, even if only some may be called, since they are part of the prompt."""
    mode = "required" if output.must_call else "auto"
    named = [{"type": "function", "function": {"name": name}} for name in output.callable]
    choice: object = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
    if len(named) == 1 and output.must_call:
        choice = named[0]
    elif len(named) in (0, len(tools)):
        choice = mode if named else "none"
    return {"tools": list(map(strict_tool_json, tools)), "tool_choice": choice}


def _read_choice(choice: Any) -> tuple[object, list[Any]]:
    def name(reference: Any) -> object:
        named = reference.get("function", reference)
        if "name" not in named and reference["type"] != "function":
            return reference["type"]
        return qualified(named.get("namespace"), named["name"])

    try:
        if choice["type"] == "allowed_tools":
            allowed = choice.get("allowed_tools", choice)
            return allowed["mode"], list(map(name, allowed["tools"]))
        return "named", [name(choice)]
    except (KeyError, TypeError, AttributeError):
        return None, []


def _bad_choice(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice: {problem}", param="tool_choice")
