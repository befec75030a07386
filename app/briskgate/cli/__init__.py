"""The `briskgate` command: a module per subcommand, each with its heavy imports inside."""

import argparse
import sys

from briskgate import __version__
from briskgate.cli import chat, profile, serve
from briskgate.errors import StartupError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="briskgate", description="A low-latency, OpenAI-compatible gateway for GPT models."
    )
    parser.add_argument("--version", action="version", version=f"briskgate {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.register(commands.add_parser("serve", help="serve models over HTTP"))
    chat.register(commands.add_parser("chat", help="chat with a running server"))
    profile.register(commands.add_parser("profile", help="draw where a running server spends time"))
    options = vars(parser.parse_args())
    try:
        options.pop("run")(options)
    except StartupError as error:
        sys.exit(f"briskgate: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
