"""What an interrupted run needs in order to go on."""

import contextlib
import pickle
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from briskgate.errors import StartupError
from briskgate.outputs import Output

VERSION = 1
SAVE_SECONDS = 30


class Bookmark:
    """A file beside the output. `inputs` are all that decide the result, by name."""

    def __init__(self, out: Output, inputs: dict[str, Any]) -> None:
        self.path, self._inputs = out.beside("checkpoint"), inputs
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at > SAVE_SECONDS

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        advice = "Add --restart to discard it."
        try:
            saved = torch.load(self.path, "cpu", weights_only=True)
            version, inputs, state = saved["version"], saved["inputs"], saved["state"]
        except (RuntimeError, OSError, EOFError, LookupError, pickle.UnpicklingError):
            raise StartupError(f"{self.path} is damaged. {advice}") from None
        if version != VERSION:
            raise StartupError(f"{self.path} is from a later release of Briskgate. {advice}")
        if changed := [name for name, value in self._inputs.items() if inputs.get(name) != value]:
            raise StartupError(
                f"{self.path} is from a run that differed in {', '.join(changed)}. Repeat that "
                f"command to resume it. {advice}"
            )
        return dict(state)

    def write(self, state: dict[str, Any]) -> None:
        with Output(self.path, overwrite=True).writing() as partial:
            torch.save({"version": VERSION, "inputs": self._inputs, "state": state}, partial)
        self._saved_at = time.monotonic()


@contextlib.contextmanager
def alone_on(out: Output) -> Iterator[None]:
    """Two runs would resume from each other's checkpoints."""
    path: Path = out.beside("lock")
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise StartupError(f"Another run is writing {out}.") from None
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def deferred_interruptions() -> Iterator[list[int]]:
    """A first Ctrl-C, SIGTERM or hang-up is only noted in the list, so that a step can end and be
    saved. It takes effect on leaving, and a second one at once."""
    noted: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        noted.append(number)
        restore()

    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {n: signal.signal(n, note) for n in endings if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield noted
    finally:
        restore()
    if noted:
        raise SystemExit(128 + noted[0])
