"""The request fields that Chat and Responses share, and Completions lacks."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from briskgate.api.openai.fields import ConversationId, GenerationBody, Truncation
from briskgate.api.openai.tools import ToolChoice
from briskgate.chat.messages import Chat, Message, Tool
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import Effort, Need, Request
from briskgate.settings.types import TemplateVariables
from briskgate.validation import Schema


class ReasoningOptions(Schema):
    effort: Effort | None = None


class ChatFields(GenerationBody):
    conversation: ConversationId | None = None
    truncation: Truncation = "auto"
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateVariables | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def effort(self) -> Effort | None:
        return self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)

    def _chat_request(
        self,
        messages: list[Message],
        tools: Sequence[Tool],
        logprobs: int | None,
        needs: list[Need],
    ) -> Request:
        variables = self.chat_template_kwargs
        chat = replace(
            Chat.of(messages, () if self.tool_choice == "none" else tools),
            variables=json.dumps(variables) if variables else None,
            opens_reply=self.continue_final_message or self.add_generation_prompt is not False,
        )
        request = self._request([chat], logprobs, truncate=self.truncation == "auto", needs=needs)
        return replace(request, reasoning_effort=self.effort)

    def _with_open_end(self, said: list[Message]) -> list[Message]:
        """Marks the last message, if it is to be continued."""
        if not self.continue_final_message:
            return said
        last = said[-1] if said else None
        if not last or last.role != "assistant" or last.calls:
            raise _cannot_continue("the last message must be an assistant's, with no tool calls")
        if self.add_generation_prompt:
            raise _cannot_continue("add_generation_prompt cannot be true as well")
        return [*said[:-1], replace(said[-1], is_open=True)]


def _cannot_continue(problem: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"continue_final_message: {problem}.", param="continue_final_message"
    )
