"""A Briskgate of a command's own: on loopback, and gone when the command is done with it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from briskgate.errors import StartupError


class PrivateServer(NamedTuple):
    url: str
    pid: int

    def megabytes(self) -> float:
        """Of the gateway and its workers, with shared pages counted once where the system can."""
        gateway = psutil.Process(self.pid)
        each = [gateway, *gateway.children(recursive=True)]
        if psutil.LINUX:
            return sum(process.memory_full_info().pss for process in each) / 2**20
        return sum(process.memory_info().rss for process in each) / 2**20


@contextlib.contextmanager
def private_server(*flags: str, program: Sequence[str] = ("briskgate",)) -> Iterator[PrivateServer]:
    """It takes no setting but the cache folder from the environment, and so touches no real store.
    `program` is a module and its first arguments."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("BRISKGATE_") or name.upper() == "BRISKGATE_CACHE_DIR"
    }
    with tempfile.TemporaryDirectory() as data:
        command = [sys.executable, "-m", *program, "serve", "--port", "0", "--data-dir", data]
        with (
            (log := Path(data, "log")).open("w") as errors,
            subprocess.Popen(
                [*command, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                text=True,
            ) as process,
            # Its input closes when this process ends, even by SIGKILL.
            subprocess.Popen(
                ["sh", "-c", f"read _; kill {process.pid}"], stdin=subprocess.PIPE
            ) as watchdog,
        ):
            try:
                ready = (re.search(r"ready at (\S+)", line) for line in process.stdout or ())
                if not (url := next(filter(None, ready), None)):
                    raise StartupError(_last_words(log))
                yield PrivateServer(url[1], process.pid)
            finally:
                watchdog.kill()
                process.terminate()


def _last_words(log: Path) -> str:
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    with contextlib.suppress(ValueError, LookupError, TypeError):
        last = json.loads(last)["message"]
    return last.removeprefix("briskgate: ") or "The server stopped before it was ready."
