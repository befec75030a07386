"""briskgate serve"""

import argparse
import json
import os
import shlex
from typing import Any

import pydantic

from briskgate.errors import StartupError
from briskgate.settings import MEGABYTE, Settings
from briskgate.telemetry.logs import configure_logging


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Each flag is also a variable: --max-queue is BRISKGATE_MAX_QUEUE."
    parser.allow_abbrev = False  # or a new flag could break a command line that works today
    for name, field in Settings.model_fields.items():
        is_list = isinstance(field.default, list)
        default = ", ".join(field.default) if is_list else field.default
        parser.add_argument(
            _flag(name),
            action="append" if is_list else "store",
            default=argparse.SUPPRESS,
            metavar=name.rpartition("_")[2].upper(),
            help=f"{field.description}{'' if default is None else f' Default: {default}'}",
        )
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    settings = _read_settings(flags)
    configure_logging()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the workers'

    from briskgate.api.server import Server, listen
    from briskgate.gateway.assembly import build_gateway

    with listen(settings.host, settings.port) as listener:
        greeting = _greeting(settings, listener.getsockname()[1])
        max_body_bytes = int(settings.max_body_mb * MEGABYTE)
        server = Server(
            build_gateway(settings), max_body_bytes, lambda: print(greeting, flush=True)
        )
        server.run([listener])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_settings(flags: dict[str, Any]) -> Settings:
    try:
        return Settings(**flags)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = _flag(name) if name in flags else f"BRISKGATE_{name.upper()}"
        problem = first["msg"].removeprefix("Value error, ")
        raise StartupError(f"{source} is {first['input']!r}: {problem}.") from None


def _greeting(settings: Settings, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = json.dumps({"model": settings.model[0], "messages": messages, "max_tokens": 100})
    curl = ["curl", f"{url}/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    return f"\nBriskgate is ready at {url}\n\n  {shlex.join(curl)}\n"
