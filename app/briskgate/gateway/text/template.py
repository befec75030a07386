"""Renders a chat with the model's own Jinja template, in the dialect that transformers defines."""

import json
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.request import Chat
from briskgate.gateway.text.tokenizer import Tokenizer
from briskgate.model_files import read_json

# For base models, which have no template. A reply ends where the model starts another turn.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\n"
    "{% endfor %}Assistant:"
)
PLAIN_STOPS = ["\nUser:", "\nAssistant:", "\nSystem:"]


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, base: Path | None = None) -> None:
        self._tokenizer = tokenizer
        self.source = _find_source(folder) or (base and _find_source(base)) or PLAIN
        self.is_plain = self.source == PLAIN
        self.stops = PLAIN_STOPS if self.is_plain else []
        self._reads_date = "strftime_now" in self.source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _format_today}
        try:
            self._template = environment.from_string(self.source, helpers | tokenizer.named_tokens)
        except jinja2.TemplateError as error:
            raise StartupError(f"The chat template in {folder} is not valid: {error}") from None

    @property
    def date(self) -> str | None:
        """What, besides the chat, decides the rendering."""
        return _format_today("%F") if self._reads_date else None

    def render(self, chat: Chat) -> str:
        """For Tokenizer.encode: the only control tokens left in it are the template's own."""
        shield = self._tokenizer.shield
        messages = [
            {"role": message.role, "content": shield(message.content)}
            | ({"name": shield(message.name)} if message.name else {})
            for message in chat.system + chat.messages
        ]
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except jinja2.TemplateError as error:
            raise InvalidRequestError(
                f"The model's chat template refused these messages: {error}", param="messages"
            ) from None


class _GenerationTag(Extension):
    """{% generation %} marks replies for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's declaration)

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _find_source(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8-sig")
    source = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    return source if isinstance(source, str) else None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_today(pattern: str) -> str:
    """Without the time of day, which would keep any prompt from being cached."""
    return date.today().strftime(pattern)
