"""The `briskgate` command: a module per subcommand, each with its heavy imports inside."""

import argparse
import signal
import sys

from briskgate import __version__
from briskgate.cli import (
    backup,
    bench,
    chat,
    check,
    clean,
    compare,
    key,
    profile,
    prune,
    pull,
    replay,
    restore,
    serve,
    tune,
    usage,
)
from briskgate.errors import StartupError


def _endings() -> list[signal.Signals]:
    """Less a hang-up under nohup."""
    return [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="briskgate", description="A low-latency, OpenAI-compatible gateway for GPT models."
    )
    parser.add_argument("--version", action="version", version=f"briskgate {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.register(commands.add_parser("serve", help="serve models over HTTP"))
    check.register(commands.add_parser("check", help="try the settings, stores and models"))
    pull.register(commands.add_parser("pull", help="download, pack and compile ahead of time"))
    clean.register(commands.add_parser("clean", help="list the disk in use, and free some"))
    key.register(commands.add_parser("key", help="make an API key"))
    usage.register(commands.add_parser("usage", help="print what each tenant has used"))
    backup.register(commands.add_parser("backup", help="copy history and usage to a file"))
    restore.register(commands.add_parser("restore", help="read a backup into a store"))
    chat.register(commands.add_parser("chat", help="chat with a running server"))
    profile.register(commands.add_parser("profile", help="draw where a running server spends time"))
    bench.register(commands.add_parser("bench", help="time one or two servers under chat load"))
    compare.register(commands.add_parser("compare", help="weigh models' speed against quality"))
    replay.register(commands.add_parser("replay", help="choose the semantic cache's threshold"))
    prune.register(commands.add_parser("prune", help="make a model smaller and faster"))
    tune.register(commands.add_parser("tune", help="fine-tune a model on your chats"))
    options = vars(parser.parse_args())
    if options["run"] is not serve.run:  # which drains; the others just clean up
        for ending in _endings():
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        options.pop("run")(options)
    except StartupError as error:
        sys.exit(f"briskgate: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
