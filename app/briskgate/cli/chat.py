"""briskgate chat"""

import argparse
import os
from typing import Any


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Ctrl-C stops a reply, /new starts again, and Ctrl-D or /exit leaves."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("message", nargs="?", help="ask only this, and exit")
    add("--url", default="http://127.0.0.1:8000/v1", help="Default: %(default)s")
    add("--model", help="By default the first that the server lists.")
    add("--api-key", default=os.environ.get("BRISKGATE_CHAT_KEY"), help="Or BRISKGATE_CHAT_KEY.")
    add("--system", help="A system prompt.")
    add("--conversation", help="Keep the history on the server, under this id.")
    add("--temperature", type=float)
    add("--max-tokens", type=int)
    add("--sentences", type=int, help="Stop after so many.")
    add("--regex", help="Stop at its first match.")
    add("--repetition", action=argparse.BooleanOptionalAction, help="Stop a reply that loops.")
    add("--deadline-ms", type=float, help="End each reply within this time.")
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    from briskgate.cli.terminal import Terminal

    rules = {name: flags[name] for name in ("sentences", "regex", "repetition", "deadline_ms")}
    fields = {name: flags[name] for name in ("model", "conversation", "temperature", "max_tokens")}
    terminal = Terminal(
        flags["url"], flags["api_key"], flags["system"], fields | {"early_stop": rules}
    )
    terminal.run(flags["message"])
