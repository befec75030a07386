"""Reads the YAML config file into plain settings."""

import difflib
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from briskgate.errors import StartupError, first_line
from briskgate.settings.schema import LIMITS, OIDC, ModelEntry, Settings
from briskgate.settings.secrets import expand, read_text
from briskgate.settings.types import is_template_text, split_draft

VERSION = 1
STAND_IN_URL = "http://unused.invalid"
Section = dict[str, Any]
KEY_FILES = ("api_key_file", "admin_key_file")
KEY_SETTINGS = ("api_key", "admin_key", *KEY_FILES)
# Only a server needs these, so other commands run without the secrets that they name.
FOR_SERVING = (*KEY_SETTINGS, *OIDC, *LIMITS, "tenant_models", "otlp_endpoint", "cors_origin")
EXPANDED = (*KEY_SETTINGS, *OIDC, "redis_url", "cache_redis_url", "otlp_endpoint", "cors_origin")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would quietly keep the last of two equal keys."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).replace("-", "_")) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(name)
        return node

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 reads 010 as octal, and 42:50, a tenant and its limit or key, in base 60."""
        is_misread = re.match(r"0\d|.*:", node.value)
        return str(node.value) if is_misread else int(self.construct_yaml_int(node))

    def construct_fraction(self, node: yaml.ScalarNode) -> float | str:
        return str(node.value) if ":" in node.value else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_fraction)


def read_config(path: Path, ignored: Collection[str] = ()) -> tuple[Section, list[Section]]:
    """The top-level settings, and the items of `models`. Values are not yet validated.

    With "upstreams" among the `ignored` keys, a model that has them gets stand-ins that are never
    called.
    """
    parsed = parse_config(path, read_text(path))
    if all(value is None for value in parsed.values()):
        raise StartupError(
            f"{path} sets nothing. To run on the defaults, write `version: 1` in it."
        )
    top = _section(
        parsed, [*Settings.model_fields.keys() - {"config"}, "models", "version"], str(path)
    )
    if str(version := top.pop("version", VERSION)) != str(VERSION):
        raise StartupError(f"{path} has version {version!r}, and this Briskgate reads {VERSION}.")
    top |= {key: [] for key in parsed.keys() & KEY_SETTINGS if not parsed[key]}
    top = {key: value for key, value in top.items() if key not in ignored}
    for key in top.keys() & EXPANDED:
        top[key] = expand(top[key], f"{path}: {key}")
    for key in top.keys() & KEY_FILES:
        files = top[key] if isinstance(top[key], list) else [top[key]]
        top[key] = [beside(path, each) for each in files]
    if "model" in top and "models" in top:
        raise StartupError(f"{path} has both model and models. Keep one.")
    items = top.pop("models", None) or top.pop("model", [])
    if isinstance(items, dict):
        raise StartupError(f"{path}: models should be a list, with a dash before each model.")

    models = []
    for index, item in enumerate(items if isinstance(items, list) else [items]):
        where = f"{path}: models[{index}]"
        entry = _section(
            {"model": item} if isinstance(item, str) else item, ModelEntry.model_fields, where
        )
        if entry.get("upstreams") and "upstreams" in ignored:
            entry["upstreams"] = [STAND_IN_URL] * 2
        elif "upstreams" in entry:
            entry["upstreams"] = _upstreams(path, entry["upstreams"], f"{where}.upstreams")
        for key in entry.keys() & {"model", "adapter"} if "upstreams" not in entry else ():
            if isinstance(name := entry[key], str) and _is_beside(path, name):
                entry[key] = str(path.parent.absolute() / name)
                if key == "model":
                    entry.setdefault("name", name)
        for name, given in _items_of(entry.get("adapters")):
            own = given if isinstance(given, dict) else {"adapter": given}
            if isinstance(folder := own.get("adapter"), str) and _is_beside(path, folder):
                entry["adapters"][name] = own | {"adapter": str(path.parent.absolute() / folder)}
        models.append(entry)
    for section in (top, *models):
        draft = section.get("draft_model")
        if isinstance(draft, str) and _is_beside(path, split_draft(draft)[0]):
            section["draft_model"] = str(path.parent.absolute() / draft)
        template = section.get("chat_template")
        if isinstance(template, str) and not is_template_text(template):
            section["chat_template"] = str(beside(path, template))
    encoder = top.get("semantic_model")
    is_served = any(encoder == each.get("name") for each in models)
    if isinstance(encoder, str) and _is_beside(path, encoder) and not is_served:
        top["semantic_model"] = str(path.parent.absolute() / encoder)
    for key in top.keys() & {"data_dir", "cache_dir"}:
        top[key] = beside(path, top[key])
    return top, models


def _items_of(given: object) -> list[tuple[Any, Any]]:
    """None of what is not a mapping, which validation then refuses."""
    return list(given.items()) if isinstance(given, dict) else []


def _upstreams(config: Path, given: object, where: str) -> object:
    upstreams = expand(given, where)
    for each in upstreams if isinstance(upstreams, list) else ():
        if isinstance(each, dict) and each.get("api_key_file"):
            each["api_key_file"] = beside(config, each["api_key_file"])
    return upstreams


def beside(config: Path, given: object) -> Path:
    try:
        return config.parent / Path(str(given)).expanduser()
    except RuntimeError:
        raise StartupError(f"{config}: {given} names the home of an unknown user.") from None


def _is_beside(config: Path, name: str) -> bool:
    """A relative folder or file is relative to the file, wherever Briskgate is started."""
    return name.startswith(".") or (bool(name.strip()) and (config.parent / name).exists())


def parse_config(path: Path, text: str) -> Section:
    """Its top level, as it is written."""
    try:
        parsed = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise StartupError(f"{path}, line {line}: {problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path} is not YAML in UTF-8: {first_line(error)}.") from None
    return _mapping(parsed or {}, str(path))


def _mapping(given: object, where: str) -> Section:
    """Keys may be spelled as the flags are."""
    if not isinstance(given, dict):
        raise StartupError(f"{where} should be a mapping of `key: value` lines.")
    return {str(key).replace("-", "_"): value for key, value in given.items()}


def _section(given: object, known: Iterable[str], where: str) -> Section:
    """A key that is left empty is unset."""
    section = _mapping(given, where)
    for key in section.keys() - set(known):
        close = difflib.get_close_matches(key.lower(), known, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        if key in ModelEntry.model_fields:
            hint = " It belongs to an item of models."
        elif key in Settings.model_fields and key != "config":
            hint = " It belongs at the top level."
        raise StartupError(f"{where} has the unknown key {key!r}.{hint}")
    return {key: value for key, value in section.items() if value is not None}
