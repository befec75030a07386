"""Progress bars on stderr."""

import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(description: str, total: int | None, unit: str, done: int = 0) -> "tqdm[NoReturn]":
    """Where stderr is a log, the bar is redrawn seldom."""
    from tqdm import tqdm

    pause = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        desc=description, total=total, unit=unit, initial=done, mininterval=pause, maxinterval=60
    )


def say(text: str) -> None:
    """For what is not the command's result, which alone goes to stdout."""
    print(text, file=sys.stderr, flush=True)
