"""Renders a chat with the model's own template."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Json, Message
from briskgate.errors import InvalidRequestError, first_line
from briskgate.gateway.prompt.formats import find_format
from briskgate.gateway.prompt.formats.chat_format import ChatFormat
from briskgate.gateway.prompt.formats.declarations import declared
from briskgate.gateway.prompt.formats.rendering import render_chat
from briskgate.gateway.prompt.jinja import JinjaTemplate, format_today
from briskgate.gateway.prompt.roles import Roles
from briskgate.gateway.prompt.structure import fallback
from briskgate.gateway.prompt.structure.syntax import learn_syntax
from briskgate.gateway.prompt.structure.told import ToldCalls
from briskgate.gateway.prompt.template_input import TemplateInput
from briskgate.gateway.prompt.thoughts import Thoughts, ThoughtStart
from briskgate.gateway.prompt.tokenizer import Tokenizer

# For base models, which have no template. A reply ends where the model starts another turn.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ '\\n' if add_generation_prompt or not loop.last }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
PLAIN_STOPS = ["\nUser:", "\nAssistant:", "\nSystem:"]
CUT_HERE = f"{secrets.randbits(96):029}"  # digits pass through any template filter unchanged


class ChatTemplate:
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, origin: Path | str) -> None:
        """`sources` has a "default" and perhaps a "tool_use", or nothing for a base model."""
        self.source = sources.get("default", PLAIN)
        self.tool_source = sources.get("tool_use")
        self.is_plain = self.source == PLAIN
        self.stops = PLAIN_STOPS if self.is_plain else []
        self._reads_date = any("strftime_now" in source for source in sources.values())
        self._default = JinjaTemplate(self.source, tokenizer.named_tokens, f"in {origin}")
        self._for_tools = self._default
        if self.tool_source:
            self._for_tools = JinjaTemplate(
                self.tool_source, tokenizer.named_tokens, f"in {origin}"
            )
        self.format = find_format(self._default, tokenizer.added_tokens)
        learnt = self.format.calls if self.format else learn_syntax(self._for_tools.render)
        self._told = None
        if not learnt and (told := ToldCalls.learn(self._for_tools.render, tokenizer.added_tokens)):
            self._told = told
            learnt = told.syntax
        self.has_tools = learnt is not None
        self.is_told_by_example = bool(self._told and self._told.has_example)
        self.call_syntax = learnt or fallback.SYNTAX
        self.thoughts = Thoughts(self._default, self.source, tokenizer.added_tokens, self.format)
        self._roles = Roles.learn(self._default)
        self._input = TemplateInput(tokenizer.escape, self.thoughts)

    @property
    def date(self) -> str | None:
        """Today's date if the template prints it, since the prompt then changes each day."""
        return format_today("%F") if self._reads_date else None

    def render(self, chat: Chat) -> str:
        """For Tokenizer.encode: the only control tokens left in it are the template's own."""
        if self.format:
            return self._render_in_format(self.format, chat)
        if not (last := chat.open_message):
            return self._render(chat)
        syntax = self.thoughts.syntax
        if syntax and (thought := self._unfinished_thought(last)) is not None:
            prompt = self._render(replace(chat, messages=chat.messages[:-1]))
            opening = "" if syntax.start_after(prompt) == "open" else syntax.opening + syntax.lead
            return prompt + opening + self._input.escape(thought)
        text, found, _ = self._render(replace(chat, opens_reply=False), CUT_HERE).partition(
            CUT_HERE
        )
        if not found:
            raise InvalidRequestError(
                "The model's chat template leaves the last message out, so it cannot be continued.",
                param="continue_final_message",
            )
        return text

    def thought_start(self, chat: Chat, prompt_end: str) -> ThoughtStart | None:
        """Where the reply stands, given the end of its prompt. None if it can hold no thought."""
        if not (syntax := self.thoughts.syntax) or self.continues_answer(chat):
            return None
        last = chat.open_message
        if last and (thought := self._unfinished_thought(last)) is not None:
            return "begun" if thought else "open"
        return syntax.start_after(prompt_end)

    def continues_answer(self, chat: Chat) -> bool:
        last = chat.open_message
        if not (last and last.content.strip()):
            return False
        return self._unfinished_thought(last) is None

    def _unfinished_thought(self, message: Message) -> str | None:
        if not message.content.strip():
            return message.reasoning or None
        syntax = self.thoughts.syntax
        return syntax.unfinished_in(message.content) if syntax else None

    def _render(self, chat: Chat, suffix: str = "") -> str:
        """`suffix` is added to the last message."""
        messages, tools = self._input.of(chat)
        if suffix:
            messages[-1]["content"] += suffix
        template = self._default
        if tools or any(message.calls or message.call_id for message in chat.messages):
            if self._told:
                messages = self._told.spelled(messages, tools)
            if self.has_tools:
                template = self._for_tools
            else:
                messages = fallback.as_plain_messages(messages, tools)
                tools = []
        messages = self._roles.arrange(messages)
        variables = self._variables(chat)
        with _refusals():
            return template.render(
                messages, tools, opens_reply=chat.opens_reply, variables=variables
            )

    def _render_in_format(self, format_: ChatFormat, chat: Chat) -> str:
        messages, tools = self._input.of(chat)
        variables = self._variables(chat)
        template = self._for_tools if tools else self._default

        def render(given: list[Json], opens_reply: bool) -> str:
            arranged = self._roles.arrange(given)
            shown = list(map(declared, tools))
            return template.render(arranged, shown, opens_reply=opens_reply, variables=variables)

        is_open = chat.open_message is not None
        with _refusals():
            return render_chat(
                format_, render, messages, variables, opens_reply=chat.opens_reply, is_open=is_open
            )

    def _variables(self, chat: Chat) -> Json:
        return self._input.escaped(json.loads(chat.variables)) if chat.variables else {}


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and may refuse in any way
        raise InvalidRequestError(
            f"The model's chat template refused these messages: {first_line(error)}",
            param="messages",
        ) from None
