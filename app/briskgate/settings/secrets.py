"""Secrets that are not written in the config file: in variables, and in files of their own."""

import functools
import json
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from briskgate.errors import StartupError
from briskgate.settings.keys import parse_key

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**20
SHORT_KEY = 16  # characters. What is left of a key that is cut below this could be guessed
REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")


class UnreadableFileError(StartupError):
    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(f"Cannot read {path}: {error.strerror}.")
        self.path = path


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
    """One [TENANT:]KEY to a line. Never none, since that could leave the server open."""
    text = read_text(path)
    check_key_file(path, text)
    if not (lines := key_lines(text)):
        raise StartupError(f"{path} holds no key.")
    return list(map(SecretStr, lines.values()))


def read_secret(path: Path) -> str:
    lines = list(key_lines(read_text(path)).values())
    if len(lines) != 1 or not re.fullmatch(r"[!-~]+", lines[0]):
        raise StartupError(f"{path} should hold one key, in printable ASCII without spaces.")
    return lines[0]


def check_key(line: str, where: str) -> None:
    """An error never quotes the line."""
    try:
        parse_key(line)
    except ValueError as error:
        raise StartupError(f"{where}: {error}.") from None


def check_key_file(path: Path, text: str, earlier: Collection[str] = ()) -> None:
    """The start of a line is a valid key too, so a file that was cut short would add an easy one.

    `earlier` are the lines that have been valid before.
    """
    lines = key_lines(text)
    for number, line in lines.items():
        check_key(line, f"{path}, line {number}")
    if not lines or (last := lines[max(lines)]) in earlier:
        return
    is_unended = text.endswith(last)
    could_be_a_name = ":" not in last and any(":" in line for line in lines.values())
    is_easy = parse_key(last).length < SHORT_KEY or could_be_a_name
    if is_unended and is_easy:
        raise StartupError(
            f"{path}, line {max(lines)} may have been cut short. If it is whole, end it with a "
            "newline."
        )
    if any(line.startswith(last if is_unended else f"{last}:") for line in earlier):
        raise StartupError(f"{path}, line {max(lines)} is an earlier line cut short.")


def key_lines(text: str) -> dict[int, str]:
    """By number, less blank lines and comments."""
    numbered = enumerate(map(str.strip, text.splitlines()), 1)
    return {number: line for number, line in numbered if line[:1] not in ("", "#")}


def read_text(path: Path) -> str:
    try:
        data = _read_pipe(path) if path.is_fifo() else _read_bytes(path)
    except OSError as error:
        raise UnreadableFileError(path, error) from None
    if len(data) > MAX_FILE_BYTES:
        raise StartupError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB.")
    try:
        return data.decode(json.detect_encoding(data))  # which knows the BOMs
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not text in UTF-8.") from None


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


# A pipe, such as <(sops -d keys), gives its text once. A reload would find no key in it, or hang.
_read_pipe = functools.cache(_read_bytes)
