"""Reads the JSON files of a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

from briskgate.errors import StartupError


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())  # from bytes, which lets a BOM through
    except FileNotFoundError:
        raise StartupError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} should hold a JSON object.")
    return content


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's config, with its text model's keys at the top."""
    return config | dict(config.get("text_config") or {})


def shard_names(index: Path) -> list[str]:
    return sorted(set(read_json(index).get("weight_map", {}).values()))
