"""briskgate chat"""

import argparse
import json
import os
import stat
import sys
from typing import Any

from briskgate.cli.arguments import base_url
from briskgate.errors import StartupError

MAX_PIPED_BYTES = 4 * 2**20


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Ctrl-C stops a reply, /new starts again, and Ctrl-D or /exit leaves."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("message", nargs="?", help="Ask only this, with any text that is piped in, and exit.")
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
        base_url(flags["url"]), flags["api_key"], flags["system"], fields | {"early_stop": rules}
    )
    terminal.run(flags["message"] and _with_piped_text(flags["message"]))


def _with_piped_text(message: str) -> str:
    """Only a pipe or a file is read. A socket that a launcher left open might never end."""
    mode = os.fstat(0).st_mode if sys.stdin else 0
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return message
    data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise StartupError(f"The piped text is over {MAX_PIPED_BYTES // 2**20} MB.")
    try:
        text = data.decode(json.detect_encoding(data))  # which knows the BOMs
    except UnicodeDecodeError:
        raise StartupError("The piped text is not in UTF-8.") from None
    return "\n\n".join([message, text.replace("\r\n", "\n")]).rstrip()
