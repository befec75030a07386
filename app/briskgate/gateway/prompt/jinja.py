"""Finds and compiles a chat template, in the dialect of Jinja that transformers defines."""

import json
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from briskgate.chat.messages import Json
from briskgate.errors import StartupError
from briskgate.model_files import read_json


class JinjaTemplate:
    def __init__(
        self,
        source: str,
        named_tokens: Mapping[str, str],
        origin: str,
        *,
        wants_parts: bool | None = None,
    ) -> None:
        """`origin` says where the source is from, for errors. `wants_parts` is probed if None."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": format_today}
        try:
            self._template = environment.from_string(source, {**helpers, **named_tokens})
            self.variables = meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateError as error:
            line = f", at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise StartupError(f"The chat template {origin} is not valid{line}: {error}") from None
        # Each render copies the globals, which is slow for a ChainMap.
        self._template.globals = dict(self._template.globals)
        # Those of models that also see images may read content only as a list of parts.
        self._wants_parts = bool(wants_parts)
        question = {"role": "user", "content": "probe_text"}
        if wants_parts is None and "probe_text" not in self.try_out([question]):
            self._wants_parts = "probe_text" in self.try_out([_with_parts(question)])

    def render(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        *,
        opens_reply: bool = False,
        variables: Json | None = None,
    ) -> str:
        if self._wants_parts:
            messages = list(map(_with_parts, messages))
        own = {"messages": messages, "tools": tools or None, "add_generation_prompt": opens_reply}
        return self._template.render({"documents": None, **(variables or {}), **own})

    def try_out(self, messages: list[Json], variables: Json | None = None) -> str:
        """Empty if it refuses them."""
        try:
            return self.render(messages, variables=variables)
        except Exception:  # a template is a program, and may refuse in any way
            return ""


class _GenerationTag(Extension):
    """{% generation %} marks replies for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's declaration)

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def find_sources(folder: Path) -> dict[str, str]:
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
        if not given:  # some multimodal models, such as Mistral Small 3.1, have only a processor's
            given = read_json(folder / "chat_template.json", optional=True).get("chat_template")
        listed: list[Any] = (
            given if isinstance(given, list) else [{"name": "default", "template": given}]
        )
        sources = {each["name"]: each["template"] for each in listed if each["template"]}
    return sources if "default" in sources else {}


def _with_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def format_today(pattern: str) -> str:
    """Without the time of day, which would keep any prompt from being cached."""
    return date.today().strftime(pattern)
