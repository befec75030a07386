"""Puts a text, or a query and a document, through a chat template as sentence-transformers does."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from briskgate.errors import InvalidRequestError, StartupError, first_line
from briskgate.gateway.prompt.jinja import JinjaTemplate, find_sources
from briskgate.gateway.prompt.tokenizer import Tokenizer
from briskgate.hashing import digest
from briskgate.protocol import Source, TextFormat

# Digits pass through any template filter unchanged.
PLACEHOLDERS = ("7310582946", "7310582947")


class PoolingTemplate:
    def __init__(self, source: Source, text_format: TextFormat, roles: Sequence[str]) -> None:
        """`roles` has one for each text of an input."""
        folder = Path(source.tokenizer_folder)
        if not (text := find_sources(folder).get("default")):
            raise StartupError(f"{folder} is saved as a model of messages, with no chat template.")
        self._tokenizer = Tokenizer(folder, text)
        wants_parts = {"flat": False, "structured": True}.get(text_format.messages or "")
        named = self._tokenizer.named_tokens
        self._template = JinjaTemplate(text, named, f"of {folder}", wants_parts=wants_parts)
        self._format = text_format
        self._roles = roles
        self.fingerprint = digest(text, self._tokenizer.fingerprint)

        placeholders = list(PLACEHOLDERS[: len(roles)])
        try:
            pieces = re.split(f"({'|'.join(placeholders)})", self._render(placeholders))
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None
        if pieces[1::2] != placeholders:
            raise StartupError(
                f"The chat template of {folder} should write the message of the "
                f"{' and then of the '.join(roles)}, once."
            )
        # The tokens before each text, and after the last.
        self.surroundings = list(map(self._tokenize, pieces[::2]))

    def encode(self, *texts: str) -> list[int]:
        """In one piece, since a token may span the template's text and the user's."""
        return self._tokenize(self._render(list(map(self._tokenizer.escape, texts))))

    def _render(self, texts: list[str]) -> str:
        prompt = self._format.prompt
        turns = [("system", prompt)] * bool(prompt) + list(zip(self._roles, texts, strict=True))
        messages = [{"role": role, "content": text} for role, text in turns]
        variables = self._format.template_variables
        opens_reply = bool(variables.get("add_generation_prompt"))
        try:
            return self._template.render(messages, opens_reply=opens_reply, variables=variables)
        except Exception as error:  # a template is a program, and may refuse in any way
            message = f"The model's chat template refuses a text: {first_line(error)}"
            raise InvalidRequestError(message) from None

    def _tokenize(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False, limit=len(text))
        return cast(list[int], ids)
