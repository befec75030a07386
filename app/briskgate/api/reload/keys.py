"""Reads the keys again, apart from all other settings.

Taking a key away always works: one that its file no longer lists is dead, whatever state that file
is in. A new key counts only if its file is whole, and all the keys in it are valid.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import SecretStr

from briskgate.errors import StartupError
from briskgate.settings import Settings
from briskgate.settings.config_file import KEY_SETTINGS, beside, parse_config
from briskgate.settings.keys import parse_key
from briskgate.settings.secrets import check_key, check_key_file, expand, key_lines, read_text

COMMENT = re.compile(r"(^|\s)#.*")
WORD = re.compile(r"""[^\s"'\[\]{},]+""")


class Listed(NamedTuple):
    setting: str  # "api_key" or "admin_key"
    line: str  # [TENANT:]KEY

    @property
    def tenant_and_key(self) -> tuple[str, bytes]:
        return parse_key(self.line)[:2]


class _Source(NamedTuple):
    file: Path | None
    lines: list[str]
    problem: str | None = None


class ReadKeys(NamedTuple):
    by_setting: dict[str, list[SecretStr]]
    files: list[Path]  # all that are named, whether or not they exist
    problems: list[str]
    are_meant: bool  # even if none of them counts yet


class KeyReader:
    def __init__(self, running: Settings, overrides: dict[str, Any], config_text: str) -> None:
        """`overrides` are from flags and variables, which never change."""
        self._config = running.config and running.config.expanduser()
        self._overrides = {name: overrides[name] for name in overrides.keys() & KEY_SETTINGS}
        self._written: dict[str, Any] = {}  # the key settings of the config file, as they stand
        self._follow_config(config_text)
        self._valid = {
            Listed(setting, key.get_secret_value().strip())
            for setting in ("api_key", "admin_key")
            for key in getattr(running, setting)
        }
        self._ever_valid = {each.line for each in self._valid}

    def read(
        self, config_text: str, is_whole: Callable[[Path], bool], *, has_limits: bool
    ) -> ReadKeys:
        """Without `has_limits`, the rest of the config is not in force. A new tenant that it names
        then gets no key yet, or it would have one and no limit."""
        rest = self._follow_config(config_text)
        problems: list[str] = []
        files: list[Path] = []
        offered: set[Listed] = set()
        listed: set[Listed] = set()
        for setting in ("api_key", "admin_key"):
            own_files = self._files(f"{setting}_file", problems)
            files += own_files
            sources = [self._read_file(file) for file in own_files] + [self._read_setting(setting)]
            for file, lines, problem in sources:
                found = {Listed(setting, line) for line in lines}
                listed |= found
                if problem:
                    problems.append(problem)
                elif not file or is_whole(file):
                    offered |= found

        new = offered - self._valid
        if not has_limits:
            tenants = {each.tenant_and_key[0] for each in self._valid}
            waiting = set(re.findall(r"([\w.-]+):(?!\s)", rest)) - tenants
            new = {each for each in new if each.tenant_and_key[0] not in waiting}
        self._valid &= listed
        self._valid |= _unless_shared(new, self._valid, problems)
        self._ever_valid |= {each.line for each in self._valid}
        by_setting: dict[str, list[SecretStr]] = {"api_key": [], "admin_key": []}
        for setting, line in self._valid:
            by_setting[setting].append(SecretStr(line))
        return ReadKeys(by_setting, files, problems, bool(listed or files or problems))

    def _follow_config(self, text: str) -> str:
        """Notes what it sets for keys, and returns the text of its other settings."""
        try:
            top = parse_config(self._config, text) if self._config else {}
        except StartupError:
            # Its structure is unknown, but what is no longer in it at all has been taken away.
            uncommented = COMMENT.sub("", text)
            words = set(WORD.findall(uncommented))
            self._written = {
                name: ",".join(kept) if isinstance(value, str) else kept
                for name, value in self._written.items()
                if (kept := [x for x in _items(value) if words.issuperset(WORD.findall(x))])
            }
            return uncommented
        self._written = {name: top.pop(name) for name in top.keys() & KEY_SETTINGS if top[name]}
        return str(top)

    def _files(self, setting: str, problems: list[str]) -> list[Path]:
        if setting in self._overrides or not self._config:
            return list(self._overrides.get(setting, []))
        files = []
        given = self._written.get(setting, [])
        for each in given if isinstance(given, list) else [given]:
            try:
                files.append(beside(self._config, expand(each, f"{self._config}: {setting}")))
            except StartupError as error:
                problems.append(str(error))
        return files

    def _read_file(self, file: Path) -> _Source:
        text = ""
        problem = None
        try:
            text = read_text(file)
            check_key_file(file, text, self._ever_valid)
        except StartupError as error:
            problem = str(error)
        return _Source(file, list(key_lines(text).values()), problem)

    def _read_setting(self, setting: str) -> _Source:
        if setting in self._overrides:
            return _Source(
                None, [key.get_secret_value().strip() for key in self._overrides[setting]]
            )
        given = self._written.get(setting, [])
        where = f"{self._config}: {setting}"
        lines = []
        problem = None
        if not all(map(_is_text, given if isinstance(given, list) else [given])):
            problem = f"{where}: a key is text. Remove an empty item, or put the key in quotes."
        for item in _items(given):
            try:
                expanded = expand(item, where)
                for line in [expanded] if isinstance(given, list) else _items(expanded):
                    check_key(line, where)
                    lines.append(line.strip())
            except StartupError as error:
                problem = str(error)
        return _Source(self._config, lines, problem)


def _items(value: object) -> list[str]:
    if isinstance(value, list):
        return [str(each) for each in value if _is_text(each)]
    return str(value).split(",") if _is_text(value) else []


def _is_text(value: object) -> bool:
    """An item that is commented out after its dash is None, which must not become a key."""
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _unless_shared(new: set[Listed], valid: set[Listed], problems: list[str]) -> set[Listed]:
    """A key that two tenants list stays with the one that had it."""
    owners = defaultdict(set)
    for each in new | valid:
        tenant, key = each.tenant_and_key
        owners[key].add(tenant)
    unshared = {each for each in new if len(owners[each.tenant_and_key[1]]) == 1}
    if unshared != new:
        problems.append("Two tenants have the same key. Give each its own.")
    return unshared
