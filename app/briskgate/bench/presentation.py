"""Tables and JSON, in one style for every command."""

import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from briskgate import __version__

REPORT_VERSION = 1


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned for a terminal, and valid as Markdown. The first row is the header."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(row: Sequence[str]) -> str:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))


def number(value: float | None, form: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, form or (",.0f" if value >= 100 or value == int(value) else ".1f"))


def to_json(report: dict[str, Any]) -> bytes:
    header = {"version": REPORT_VERSION, "briskgate": __version__, "machine": _machine()}
    return (json.dumps(header | report, indent=2, allow_nan=False) + "\n").encode()


def _machine() -> dict[str, Any]:
    """The one that ran the command."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(names, platform.machine()),
        "cpus": os.cpu_count(),
        "system": platform.system(),
    }
