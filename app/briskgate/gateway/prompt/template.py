"""Renders a chat with the model's own Jinja template, in the dialect that transformers defines."""

import json
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from briskgate.chat.messages import Chat
from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.prompt.structure import fallback
from briskgate.gateway.prompt.structure.syntax import learn_syntax
from briskgate.gateway.prompt.template_input import as_template_input
from briskgate.gateway.prompt.tokenizer import Tokenizer
from briskgate.model_files import read_json

# For base models, which have no template. A reply ends where the model starts another turn.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ '\\n' if add_generation_prompt or not loop.last }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
PLAIN_STOPS = ["\nUser:", "\nAssistant:", "\nSystem:"]


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, base: Path | None = None) -> None:
        self._tokenizer = tokenizer
        sources = _find_sources(folder) or (base and _find_sources(base)) or {"default": PLAIN}
        self.source = sources["default"]
        self.tool_source = sources.get("tool_use")
        self.is_plain = self.source == PLAIN
        self.stops = PLAIN_STOPS if self.is_plain else []
        self._reads_date = any("strftime_now" in source for source in sources.values())
        self._default = _compile(self.source, tokenizer, folder)
        self._for_tools = self._default
        if self.tool_source:
            self._for_tools = _compile(self.tool_source, tokenizer, folder)
        learnt = learn_syntax(partial(_render, self._for_tools, add_generation_prompt=False))
        self.has_tools = learnt is not None
        self.call_syntax = learnt or fallback.SYNTAX
        self._has_system = _takes_system_messages(self._default)

    @property
    def date(self) -> str | None:
        """Today's date if the template prints it, since the prompt then changes each day."""
        return _format_today("%F") if self._reads_date else None

    def render(self, chat: Chat, *, open_reply: bool = True) -> str:
        """For Tokenizer.encode: the only control tokens left in it are the template's own."""
        messages, tools = as_template_input(chat, self._tokenizer.escape)
        template = self._default
        if tools or any(message.calls or message.call_id for message in chat.messages):
            if self.has_tools:
                template = self._for_tools
            else:
                messages = fallback.as_plain_messages(messages, tools, has_system=self._has_system)
                tools = []
        try:
            return _render(template, messages, tools, add_generation_prompt=open_reply)
        except (jinja2.TemplateError, TypeError) as error:
            raise InvalidRequestError(
                f"The model's chat template refused these messages: {error}", param="messages"
            ) from None


class _GenerationTag(Extension):
    """{% generation %} marks replies for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's declaration)

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _find_sources(folder: Path) -> dict[str, str]:
    """By name. Empty unless one is the default."""
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    sources = {
        k: (folder / f).read_text("utf-8-sig") for k, f in files.items() if (folder / f).exists()
    }
    if "default" not in sources:
        given = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
        listed: list[Any] = (
            given if isinstance(given, list) else [{"name": "default", "template": given}]
        )
        sources = {each["name"]: each["template"] for each in listed if each["template"]}
    return sources if "default" in sources else {}


def _compile(source: str, tokenizer: Tokenizer, folder: Path) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": _format_today}
    try:
        template = environment.from_string(source, helpers | tokenizer.named_tokens)
    except jinja2.TemplateError as error:
        raise StartupError(f"The chat template in {folder} is not valid: {error}") from None
    template.globals = dict(template.globals)  # each render copies it, which is slow for a ChainMap
    return template


def _render(
    template: jinja2.Template,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]],
    *,
    add_generation_prompt: bool = True,
) -> str:
    return template.render(
        messages=messages,
        tools=tools or None,
        documents=None,
        add_generation_prompt=add_generation_prompt,
    )


def _takes_system_messages(template: jinja2.Template) -> bool:
    messages = [{"role": role, "content": f"probe_{role}"} for role in ("system", "user")]
    try:
        return "probe_system" in _render(template, messages, [])
    except (jinja2.TemplateError, TypeError):
        return False


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_today(pattern: str) -> str:
    """Without the time of day, which would keep any prompt from being cached."""
    return date.today().strftime(pattern)
