"""Secrets that are not written in the config file: in variables, and in files of their own."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import pydantic
from pydantic import SecretStr

from briskgate.errors import StartupError
from briskgate.settings.types import Key

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**20
REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_keys = pydantic.TypeAdapter(Key)


def expand(value: Any, where: str) -> Any:
    """Puts each variable's value in place of its ${NAME}, in all the text within `value`."""

    def replacement(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not match[1]:
            raise StartupError(f"{where}: write a variable as ${{NAME}}, and a plain ${{ as $${{.")
        if not (found := os.environ.get(match[1], "").strip()):
            raise StartupError(f"{where} needs the variable {match[1]}, which is unset or empty.")
        return found

    if isinstance(value, list):
        return [expand(each, where) for each in value]
    if isinstance(value, dict):
        return {name: expand(each, where) for name, each in value.items()}
    if not isinstance(value, str):
        return value
    if bare := re.fullmatch(r"(?:[\w.-]+:|Bearer )?\$([A-Z][A-Z0-9]*_[A-Z0-9_]+)", value):
        log.warning("%s is taken as it is written. For a variable, write ${%s}", where, bare[1])
    return REFERENCE.sub(replacement, value)


def read_keys(path: Path) -> list[SecretStr]:
    """One [TENANT:]KEY to a line. An error never quotes the line."""
    keys = []
    for number, line in _lines(path):
        try:
            keys.append(_keys.validate_python(line))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise StartupError(f"{path}, line {number}: {problem}.") from None
    return keys


def read_secret(path: Path) -> str:
    (_, secret), *others = _lines(path)
    if others or not re.fullmatch(r"[!-~]+", secret):
        raise StartupError(f"{path} should hold one key, in printable ASCII without spaces.")
    return secret


def _lines(path: Path) -> list[tuple[int, str]]:
    """Never empty, since a file that was cut short must not leave the server open."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        text = data.decode(json.detect_encoding(data))  # which knows the BOMs
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not text in UTF-8.") from None
    if len(data) > MAX_FILE_BYTES:
        raise StartupError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB.")
    numbered = enumerate(map(str.strip, text.splitlines()), 1)
    if not (lines := [(number, line) for number, line in numbered if line[:1] not in ("", "#")]):
        raise StartupError(f"{path} holds no key.")
    return lines
