"""The body of a request to /v1/responses."""

from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from briskgate.api.body import invalid_field
from briskgate.api.openai.chat_fields import ChatFields
from briskgate.api.openai.client_tools import OtherTool, ResponseTool
from briskgate.api.openai.fields import (
    MAX_TOP_LOGPROBS,
    OWN_FIELDS,
    UNLIMITED,
    Metadata,
    TokenCount,
    Translated,
    Truncation,
    encode_in_order,
)
from briskgate.api.openai.formats import TextFormatOption
from briskgate.api.openai.guided import GuidedFields
from briskgate.api.openai.items import InputItems
from briskgate.api.openai.response_events import describe_response
from briskgate.api.openai.tools import as_chat_fields, to_output
from briskgate.api.wire import Json
from briskgate.chat.messages import Message, Tool, join_pieces
from briskgate.chat.reading import MAX_TOOLS
from briskgate.errors import InvalidRequestError
from briskgate.gateway.history.continuation import Continuation
from briskgate.gateway.history.records import Item
from briskgate.gateway.request import Output, Written
from briskgate.validation import Schema


class TextOptions(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"verbosity": ["medium"]}

    format: TextFormatOption = TextFormatOption(type="text")


class ResponseBody(ChatFields):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "background": [False],
        "context_management": [[]],
        "moderation": [],
        "prompt": [],
        "response_format": [],
        "guided_whitespace_pattern": [],
    }
    limit_fields: ClassVar[tuple[str, ...]] = ("max_output_tokens", *ChatFields.limit_fields)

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

    def translate(self, items: list[Item]) -> Translated:
        """`items` are those of `input`."""
        if self.conversation and self.previous_response_id:
            raise InvalidRequestError(
                "Give conversation or previous_response_id, not both.", param="conversation"
            )
        if not (items or self.conversation or self.previous_response_id):
            raise InvalidRequestError("input: Field required", param="input")
        items = self._with_open_end(items)
        system = [Message.of("system", self.instructions)] if self.instructions else []
        messages = system + join_pieces(item.message for item in items)
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if has_logprobs else None
        request = self._chat_request(messages, self._tools, logprobs)
        refusal = self._local_refusal(messages)
        if refusal and refusal.param and refusal.param.startswith("messages"):
            problem = str(refusal).partition(": ")[2]
            at = next(at for at, item in enumerate(items) if item.media)
            refusal = invalid_field(["input", at, "content"], problem)
        if not (self.store or self.conversation or self.previous_response_id):
            return Translated(request, local_refusal=refusal)
        continuation = Continuation(
            items,
            self.conversation,
            self.previous_response_id,
            self.instructions,
            describe=partial(describe_response, self.echo()) if self.store else None,
        )
        return Translated(request, continuation, refusal)

    def hosted_tools(self) -> list[str]:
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

    @cached_property
    def _tools(self) -> list[Tool]:
        tools = [tool for each in self.tools for tool in each.to_tools()]
        if len(tools) > MAX_TOOLS:
            message = f"A call may have {MAX_TOOLS} tools, with those in namespaces."
            raise InvalidRequestError(message, param="tools")
        return tools

    def _tool_output(self) -> Output:
        hosted = self.hosted_tools()
        return to_output(
            self._tools, self.tool_choice, hosted, is_parallel=self.parallel_tool_calls
        )

    def _written(self) -> Written:
        """What the translation to chat would lose."""
        as_in_a_chat = ("prediction", "user", "safety_identifier")
        shared = (*(self.model_extra or {}), *GuidedFields.__pydantic_fields__, *as_in_a_chat)
        fields = {k: self._given[k] for k in shared if self._given.get(k) is not None}
        fields = {k: v for k, v in fields.items() if k not in (*OWN_FIELDS, *self.unsupported)}
        if self.text.format.type == "json_schema":
            named = {k: v for k, v in self._given["text"]["format"].items() if k != "type"}
            named = {"name": self.text.format.name} | named
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        if self._tools:
            fields |= as_chat_fields(self._tools, self._tool_output())
        return Written(encode_in_order(fields), is_whole=False)

    def _format(self) -> TextFormatOption:
        return self.text.format
