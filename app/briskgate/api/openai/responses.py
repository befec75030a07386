"""The body of a request to /v1/responses."""

from functools import partial
from typing import Annotated, Any, ClassVar

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, PrivateAttr

from briskgate.api.openai.chat_fields import ChatFields
from briskgate.api.openai.client_tools import OtherTool, ResponseTool, tools_in
from briskgate.api.openai.compaction import asks_to_compact
from briskgate.api.openai.fields import (
    MAX_TOP_LOGPROBS,
    UNLIMITED,
    Metadata,
    TokenCount,
    Translated,
    Truncation,
)
from briskgate.api.openai.formats import TextFormatOption
from briskgate.api.openai.items import InputItems, latest_effort
from briskgate.api.openai.response_events import describe_response
from briskgate.api.openai.tools import HostedToolError, to_output
from briskgate.chat.messages import RESPONSES, Chat, Json, Message, Tool, join_items
from briskgate.chat.reading import MAX_TOOLS
from briskgate.errors import InvalidRequestError
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.turn import Continuation
from briskgate.gateway.request import Need, Output, Request
from briskgate.validation import Options


class TextOptions(Options):
    verbosity: str = "medium"
    format: TextFormatOption = TextFormatOption(type="text")


# The gateway keeps the history, so these are not for an upstream.
OWN_FIELDS = ("input", "previous_response_id", "store", "background", "max_output_tokens", "stop")


class ResponseBody(ChatFields):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "background": [False],
        "response_format": [],
    }
    only_for_upstreams: ClassVar[dict[str, list[Any]]] = {
        "background": [False],
        "context_management": [[]],
        "moderation": [],
        "prompt": [],
        "guided_whitespace_pattern": [],
    }
    dialect: ClassVar[str] = RESPONSES
    limit_fields: ClassVar[tuple[str, ...]] = ("max_output_tokens", *ChatFields.limit_fields)

    _tools: list[Tool] = PrivateAttr()  # those that a model is offered

    input: Annotated[
        InputItems,
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | InputItems,
        ),
    ] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Truncation = "disabled"
    max_output_tokens: TokenCount | None = None
    include: list[str] = Field(default_factory=list, max_length=32)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: Metadata = Field(default_factory=dict)
    text: TextOptions = TextOptions()
    tools: list[ResponseTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)

    def translate(self, items: list[Item], headers: dict[str, str] | None = None) -> Translated:
        """`items` are those of `input`."""
        if self.conversation and self.previous_response_id:
            raise InvalidRequestError(
                "Give conversation or previous_response_id, not both.", param="conversation"
            )
        if not (items or self.conversation or self.previous_response_id):
            raise InvalidRequestError("input: Field required", param="input")
        said = self._with_open_end([item.message for item in items])
        items = [replace(item, message=each) for item, each in zip(items, said, strict=True)]
        system = [Message.of("system", self.instructions)] if self.instructions else []
        messages = system + join_items(said)
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if has_logprobs else None
        self._offer(said)
        request = self._chat_request(messages, self._tools, logprobs, self._needs(said))
        request = replace(request, reasoning_effort=latest_effort(said) or self.effort)
        if headers and request.origin:
            request = replace(request, origin=replace(request.origin, headers=headers))
        if is_compacting := asks_to_compact(items):
            request = replace(request, output=Output())
        is_stored = self.store and not is_compacting
        if not (is_stored or self.conversation or self.previous_response_id):
            return Translated(request)
        continuation = Continuation(
            items,
            self.conversation,
            self.previous_response_id,
            self.instructions,
            describe=partial(describe_response, self.echo()) if is_stored else None,
            with_history=None if is_compacting else self._with_history,
        )
        return Translated(request, continuation)

    def _hosted_tools(self) -> list[str]:
        """The types of those that are left out, since only OpenAI's own servers could run them."""
        others = (each for each in self.tools if isinstance(each, OtherTool))
        return list(dict.fromkeys(each.type for each in others if not each.to_tools()))

    def echo(self) -> Json:
        """What a response repeats of its request."""
        repeated = (
            *("instructions", "previous_response_id", "store", "truncation", "metadata"),
            *("temperature", "top_p", "top_logprobs", "tool_choice", "parallel_tool_calls"),
        )
        return {name: getattr(self, name) for name in repeated} | {
            "conversation": {"id": self.conversation} if self.conversation else None,
            "max_output_tokens": None if (limit := self._token_limit()) == UNLIMITED else limit,
            "reasoning": {"effort": self.effort, "summary": None},
            "text": {"format": self.text.format.echo()},
            "tools": [each.model_dump(serialize_as_any=True) for each in self.tools],
        }

    def _offer(self, said: list[Message]) -> None:
        """A deferred tool waits for a search, if the client can run one."""
        listed = [tool for each in self.tools for tool in each.to_tools()]
        can_search = any(tool.kind == "tool_search" for tool in listed)
        self._tools = [
            replace(t, is_found=False) for t in listed if not (can_search and t.is_found)
        ]
        names = {tool.name for tool in self._tools}
        self._tools += {t.name: t for t in tools_in(said) if t.name not in names}.values()
        if len(self._tools) > MAX_TOOLS:
            message = f"A call may have {MAX_TOOLS:,} tools, with those in namespaces and items."
            raise InvalidRequestError(message, param="tools")

    def _with_history(self, request: Request) -> Request:
        """Stored items may have brought tools, or changed the effort."""
        chat = request.chat or Chat([])
        said = chat.system + chat.messages
        request = replace(request, reasoning_effort=latest_effort(said) or self.effort)
        self._offer(said)
        if len(self._tools) <= len(chat.tools) or self.tool_choice == "none":
            return request
        return replace(request, prompts=[replace(chat, tools=self._tools)], output=self._output())

    def _choice(self) -> Output | Need:
        hosted = self._hosted_tools()
        try:
            is_parallel = self.parallel_tool_calls
            return to_output(self._tools, self.tool_choice, hosted, is_parallel=is_parallel)
        except HostedToolError as error:
            return Need("tool_choice", problem=f"tool_choice: {error}")

    def _tool_output(self) -> Output:
        return choice if isinstance(choice := self._choice(), Output) else Output()

    def _needs(self, said: list[Message]) -> list[Need]:
        needs = [Need(f"input[{at}].content", "content") for at, m in enumerate(said) if m.media]
        needs += [Need(kind, "tool") for kind in self._hosted_tools()]
        if isinstance(choice := self._choice(), Need):
            needs.append(choice)
        if self.text.verbosity != "medium":
            needs.append(Need("verbosity", "hint"))
        return needs

    def _for_upstreams(self, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if name not in OWN_FIELDS}

    def _format(self) -> TextFormatOption:
        return self.text.format
