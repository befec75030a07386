"""briskgate key"""

import argparse
import secrets
import time
from typing import Any

from briskgate.errors import StartupError
from briskgate.progress import say
from briskgate.settings.keys import key_digest, parse_key


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Prints a new key, and then its line for --api-key-file or --admin-key-file. The line "
        "holds only a digest, and the key is stored nowhere."
    )
    parser.add_argument("tenant", metavar="TENANT")
    parser.add_argument("--label", help="What usage and the log call it.")
    parser.add_argument("--expires", help="When it stops working, in UTC, as 2027-06-30.")
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    key = f"bg-{secrets.token_urlsafe(32)}"
    options = [f"{name}={flags[name]}" for name in ("label", "expires") if flags[name] is not None]
    line = " ".join([f"{flags['tenant']}:sha256:{key_digest(key.encode()).hex()}", *options])
    try:
        given = parse_key(line)
    except ValueError as error:
        raise StartupError(f"{error}.") from None
    if given.tenant != flags["tenant"]:
        raise StartupError("a tenant's name has no colon or space.")
    if given.expires <= time.time():
        raise StartupError("--expires is in the past.")
    say("The key, which is shown only now:")
    print(key, flush=True)
    say("\nIts line for the file of keys:")
    print(line)
