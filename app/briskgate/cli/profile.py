"""briskgate profile"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from briskgate.cli.arguments import base_url
from briskgate.errors import StartupError, first_line


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Samples a running server, and writes a flame graph."
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="Default: %(default)s")
    add("--admin-key", help="By default the first in BRISKGATE_ADMIN_KEY.")
    add("--seconds", type=float, default=10, help="Default: %(default)s")
    add("--worker", type=int, help="Its index in /status, or its pid. By default, the gateway.")
    add("--format", choices=["svg", "folded"], default="svg", help="Default: %(default)s")
    add("--out", help="A file, or - for standard output. Default: profile.svg or profile.folded")
    add("--overwrite", action="store_true", help="Replace the file if it exists.")
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    out = None if flags["out"] == "-" else Path(flags["out"] or f"profile.{flags['format']}")
    if out and out.exists() and not flags["overwrite"]:
        raise StartupError(f"{out} exists. Choose another --out, or add --overwrite.")
    if out and (out.is_dir() or not os.access(out.parent, os.W_OK)):
        raise StartupError(f"Cannot write {out}. Choose another --out.")
    print(f"Sampling for {flags['seconds']:g} s", file=sys.stderr)
    profile = _fetch(flags)
    if out:
        out.write_bytes(profile)
        print(f"Wrote {out}", file=sys.stderr)
    else:
        sys.stdout.buffer.write(profile)


def _fetch(flags: dict[str, Any]) -> bytes:
    import httpx

    url = base_url(flags["url"]).removesuffix("/v1")
    as_served = os.environ.get("BRISKGATE_ADMIN_KEY", "").partition(",")[0]  # [TENANT:]KEY
    key = flags["admin_key"] or as_served.split(":", 1)[-1].strip()
    query = {name: flags[name] for name in ("seconds", "worker", "format")}
    try:
        response = httpx.get(
            f"{url}/debug/profile",
            params={name: value for name, value in query.items() if value is not None},
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=5),
        )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise StartupError(f"Cannot reach {url}: {first_line(error)}") from None
    if response.is_success:
        return response.content
    try:
        problem = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        problem = "Is that a Briskgate?"
    hint = " Pass it with --admin-key." if response.status_code == 401 and not key else ""
    raise StartupError(f"{url} answered {response.status_code}. {problem}{hint}")
