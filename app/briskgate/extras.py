"""The parts of Briskgate that a plain install leaves out."""

import importlib.util
import shlex
import sys
from typing import Literal

from briskgate.errors import StartupError

Extra = Literal["torch", "tune", "otel"]
TORCH_MODULES = ("torch", "transformers", "accelerate", "peft")


def has_torch() -> bool:
    return all(map(importlib.util.find_spec, TORCH_MODULES))


def how_to_add(extra: Extra) -> str:
    """pip takes the extra from the package as it is installed, wherever that came from."""
    command = shlex.join([sys.executable, "-m", "pip", "install", f"briskgate[{extra}]"])
    return f"Install it with: {command}" + "  (in a checkout: make torch)" * (extra != "otel")


def require_torch(purpose: str, extra: Extra = "torch") -> None:
    if not has_torch():
        raise StartupError(f"{purpose} needs the extra briskgate[{extra}]. {how_to_add(extra)}")
