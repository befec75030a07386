"""The bodies of /v1/messages, and their translation to the gateway's request."""

from typing import Literal

from msgspec.structs import replace
from pydantic import ConfigDict, Field

from briskgate.api.anthropic.blocks import BlockMessage, Content
from briskgate.api.anthropic.tools import Toolbox, ToolChoice, ToolDefinition
from briskgate.api.common_fields import MAX_MESSAGES, Stops, encode_in_order, require_fitting_rules
from briskgate.chat.messages import ANTHROPIC, Chat, Message, Native, Text
from briskgate.chat.reading import MAX_TOOLS, JsonSchema, schema_text
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import (
    Effort,
    Need,
    Origin,
    Output,
    Request,
    SamplingOptions,
    StopRules,
)
from briskgate.settings.early_stop import EarlyStop
from briskgate.validation import KeptAsGiven, Options, Schema

# These are not for an upstream, or go to it in a form that the gateway decides.
OWN_FIELDS = ("model", "messages", "system", "stream", "max_tokens", "early_stop")
HINTS = ("context_management",)  # without which a model only reads more of the chat


class Thinking(Options):
    type: str = "adaptive"  # all but "enabled" and "disabled" leave it to the model
    budget_tokens: int | None = Field(default=None, ge=1, lt=2**31)


class JsonFormat(Schema):
    type: Literal["json_schema"]
    schema_: JsonSchema = Field(alias="schema")


class OutputConfig(Options):
    effort: Effort | None = None
    format: JsonFormat | None = None


class UserMetadata(Options):
    user_id: str | None = None


class CountTokensBody(Schema, KeptAsGiven):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[BlockMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Content = ()
    tools: list[ToolDefinition] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None  # the older place of output_config.format

    def translate(self, headers: dict[str, str]) -> Request:
        toolbox = Toolbox(self.tools)
        messages = list(map(toolbox.follow, self._messages()))
        tools = [] if self.tool_choice.type == "none" else list(toolbox.offered.values())
        others = (name for name in self.model_extra or () if name not in OWN_FIELDS)
        needs = [Need(name, "hint" if name in HINTS else "unknown") for name in others]
        needs += [Need(kind, "tool") for kind in dict.fromkeys(t.type for t in toolbox.hosted)]
        if any(message.media for message in messages):
            needs.append(Need("messages", "content"))
        output = self.tool_choice.to_output(toolbox)
        if isinstance(output, Need):
            needs.append(output)
            output = Output()
        fields = {k: v for k, v in self._given.items() if k not in OWN_FIELDS and v is not None}
        if format_ := self.output_config.format or self.output_format:
            schema = schema_text(format_.schema_)
            output = replace(output, schema=schema, schema_field="output_config.format")
        thinking = self.thinking
        return Request(
            prompts=[Chat.of(messages, tools)],
            output=output,
            reasoning_effort="none" if thinking.type == "disabled" else self.output_config.effort,
            reasoning_budget=thinking.budget_tokens if thinking.type == "enabled" else None,
            wants_reasoning="thinking" in self.model_fields_set and thinking.type == "adaptive",
            origin=Origin(Native(ANTHROPIC, encode_in_order(fields)), needs, headers),
        )

    def _messages(self) -> list[Message]:
        """A last message of the assistant's is a prefill, which the reply continues."""
        system = [part for part in self.system if part != Text("")]
        is_list = isinstance(self._given.get("system"), list)
        messages = [Message("system", system, is_list=is_list)] if system else []
        for index, each in enumerate(self.messages):
            messages += each.to_messages(f"messages[{index}]", self._given["messages"][index])
        last = messages[-1]
        if last.role != "assistant":
            return messages
        if last.calls:
            message = "messages: a tool_use block must be followed by its tool_result."
            raise InvalidRequestError(message, param="messages")
        if any(part != Text("") for part in last.parts):
            return [*messages[:-1], replace(last, is_open=True)]
        if not messages[:-1]:
            raise InvalidRequestError("messages: all of them are empty.", param="messages")
        return messages[:-1]


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=0, lt=2**63)  # 0 only fills the cache, by a token that is not shown
    stream: bool = False
    stop_sequences: Stops = Field(default=[])
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    metadata: UserMetadata = UserMetadata()
    early_stop: EarlyStop | None = None

    def translate(self, headers: dict[str, str]) -> Request:
        request = super().translate(headers)
        require_fitting_rules(self.early_stop, request.output)
        return replace(
            request,
            max_tokens=self.max_tokens or 1,
            stop=StopRules.of(self.early_stop, [stop for stop in self.stop_sequences if stop]),
            sampling=SamplingOptions(
                temperature=self.temperature, top_p=self.top_p, top_k=self.top_k
            ),
            origin=request.origin and replace(request.origin, user=self.metadata.user_id),
        )
