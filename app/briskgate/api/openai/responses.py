"""The body of a request to /v1/responses."""

from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from briskgate.api.openai.fields import (
    MAX_TOP_LOGPROBS,
    ConversationId,
    GenerationBody,
    Metadata,
    TokenCount,
    Truncation,
)
from briskgate.api.openai.formats import TextFormatOption
from briskgate.api.openai.items import InputItems
from briskgate.api.openai.response_events import describe_response
from briskgate.api.openai.tools import ToolChoice, to_output
from briskgate.api.wire import Json
from briskgate.chat.messages import Chat, Message, Tool, join_calls
from briskgate.chat.reading import MAX_TOOLS, Function
from briskgate.errors import InvalidRequestError
from briskgate.gateway.history.continuation import Continuation
from briskgate.gateway.request import Output, Request
from briskgate.validation import Schema


class TextOptions(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"verbosity": ["medium"]}

    format: TextFormatOption = TextFormatOption(type="text")


class ReasoningOptions(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = {"effort": ["none"], "summary": []}


class ResponseBody(GenerationBody):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "background": [False],
        "context_management": [[]],
        "moderation": [],
        "prompt": [],
        "response_format": [],
    }

    input: Annotated[
        InputItems,
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | InputItems,
        ),
    ] = Field(default_factory=list)
    instructions: str | None = None
    conversation: ConversationId | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Truncation = "disabled"
    max_output_tokens: TokenCount | None = None
    include: list[str] = Field(default_factory=list, max_length=32)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: Metadata = Field(default_factory=dict)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[Function] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def to_request(self) -> Request:
        if self.conversation and self.previous_response_id:
            raise InvalidRequestError(
                "Give conversation or previous_response_id, not both.", param="conversation"
            )
        if not (self.input or self.conversation or self.previous_response_id):
            raise InvalidRequestError("input: Field required", param="input")
        system = [Message.of("system", self.instructions)] if self.instructions else []
        messages = system + join_calls(each.to_item().message for each in self.input)
        chat = Chat.of(messages, () if self.tool_choice == "none" else self._tools())
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if has_logprobs else None
        return self._request([chat], logprobs, truncate=self.truncation == "auto")

    def to_continuation(self) -> Continuation | None:
        if not (self.store or self.conversation or self.previous_response_id):
            return None
        return Continuation(
            [each.to_item() for each in self.input],
            self.conversation,
            self.previous_response_id,
            self.instructions,
            describe=partial(describe_response, self.echo()) if self.store else None,
        )

    def echo(self) -> Json:
        """What a response repeats of its request."""
        repeated = (
            *("instructions", "previous_response_id", "store", "truncation", "metadata"),
            *("temperature", "top_p", "top_logprobs", "tool_choice", "parallel_tool_calls"),
        )
        return {name: getattr(self, name) for name in repeated} | {
            "conversation": {"id": self.conversation} if self.conversation else None,
            "max_output_tokens": self._token_limit(),
            "text": {"format": self.text.format.echo()},
            "tools": [each.model_dump() for each in self.tools],
        }

    def _tools(self) -> list[Tool]:
        return [each.to_tool() for each in self.tools]

    def _tool_output(self) -> Output:
        return to_output(self._tools(), self.tool_choice, is_parallel=self.parallel_tool_calls)

    def _format(self) -> TextFormatOption:
        return self.text.format

    def _token_limit(self) -> int | None:
        return self.max_output_tokens or super()._token_limit()
