"""Flags that several commands share, and numbers that are checked as they are parsed."""

import argparse
import math
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from briskgate.errors import StartupError
from briskgate.outputs import Output, report_files

Number = TypeVar("Number", int, float)


def within(kind: type[Number], least: float, most: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        noun = "a whole number" if kind is int else "a number"
        bounds = f"from {least:g} to {most:,g}" if most < math.inf else f"of at least {least:g}"
        try:
            if least <= (value := kind(text)) <= most and value < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {bounds}")

    return parse


def share(text: str) -> float:
    """0.15 or 15%."""
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.15 or 15%")
    return value


def base_url(given: str) -> str:
    url = (given if "://" in given else f"http://{given}").rstrip("/")
    try:
        parts = urlsplit(url := url.removesuffix("/chat/completions"))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url if parts.path else f"{url}/v1"
    except ValueError:
        pass
    raise StartupError(f"{given} is not a URL such as http://127.0.0.1:8000/v1.")


def add_report_flags(parser: argparse.ArgumentParser, default: str) -> None:
    explanation = f"Writes NAME.json and NAME.png. Default: {default}, numbered if that is taken."
    parser.add_argument("--out", metavar="NAME", help=explanation)
    parser.add_argument("--overwrite", action="store_true", help="Replace those files.")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """For the commands that write a model."""
    add = parser.add_argument
    add("model", help="A Hugging Face model name or a folder.")
    add("--out", required=True, metavar="DIR", help="The folder to write.")
    add("--overwrite", action="store_true", help="Replace that folder.")
    add("--seed", type=within(int, 0, 2**31), default=0, help="Default: %(default)s")
    add_machine_flags(parser)


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="auto, cpu, cuda, cuda:N or mps. Default: auto")
    parser.add_argument("--threads", type=within(int, 1, 256), help="By default as in serve.")
    parser.add_argument(
        "--trust-remote-code", action="store_true", default=None, help="As in serve."
    )
    parser.add_argument("--cache-dir", metavar="DIR", help="As in serve.")


def model_output(flags: dict[str, Any]) -> Output:
    out = Output(flags["out"], overwrite=flags["overwrite"], is_folder=True)
    out.spare(flags["model"], flags["data"], flags["held_out"])
    return out


def report_outputs(flags: dict[str, Any], default: str) -> tuple[Output, Output]:
    json_file, picture = report_files(flags["out"], default, overwrite=flags["overwrite"])
    json_file.spare(flags["data"])
    return json_file, picture
