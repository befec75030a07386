"""`tool_choice`. Chat nests under `function` what Responses has flat."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import WithJsonSchema

from briskgate.chat.items import qualified
from briskgate.chat.messages import Tool
from briskgate.chat.reading import MAX_TOOLS
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Output

ToolChoice = Annotated[Any, WithJsonSchema({"type": ["string", "object"]})]  # see to_output


class HostedToolError(Exception):
    """The choice can be met only by a provider that runs the tools that have been left out."""


def to_output(
    tools: list[Tool], choice: object, hosted: Sequence[str] = (), *, is_parallel: bool
) -> Output:
    """`hosted` are the types of the tools that have been left out."""
    if not tools and choice in ("none", "auto"):
        return Output()
    names = Counter(tool.name for tool in tools)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InvalidRequestError(f"Two tools are called {repeated[0]}.", param="tools")
    mode, chosen = (choice, list(names)) if isinstance(choice, str) else _read_choice(choice)
    if mode not in ("none", "auto", "required", "named"):
        raise _bad_choice("It should be none, auto, required, or name a function.")
    if mode == "named" and chosen[0] in hosted and chosen[0] not in names:
        raise HostedToolError(f"{chosen[0]} is a tool that only OpenAI's own servers can run.")
    chosen = [name for name in chosen if name not in hosted or name in names]
    if len(chosen) > MAX_TOOLS:
        raise _bad_choice(f"It may name {MAX_TOOLS} tools.")
    if unknown := [name for name in chosen if name not in names]:
        raise _bad_choice(f"{str(unknown[0])[:128]} is not in tools.")
    if (must_call := mode in ("required", "named")) and not chosen:
        problem = "It requires a call, and there is no tool that can be offered."
        raise HostedToolError(problem) if hosted else _bad_choice(problem)
    if mode == "none" or not chosen:
        return Output()
    return Output(callable=chosen, must_call=must_call, is_parallel=is_parallel and mode != "named")


def _read_choice(choice: Any) -> tuple[object, list[Any]]:
    def name(reference: Any) -> object:
        named = reference.get("function", reference)
        if "name" not in named and reference["type"] != "function":
            return reference["type"]
        return qualified(named.get("namespace"), named["name"])

    try:
        if choice["type"] == "allowed_tools":
            allowed = choice.get("allowed_tools", choice)
            return allowed["mode"], [str(name(each)) for each in allowed["tools"]]
        return "named", [str(name(choice))]
    except (KeyError, TypeError, AttributeError):
        return None, []


def _bad_choice(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tool_choice: {problem}", param="tool_choice")
