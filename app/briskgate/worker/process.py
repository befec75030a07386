"""A worker's life: load the model, serve until the gateway goes, leave nothing behind."""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from briskgate.errors import StartupError
from briskgate.protocol import Cancel, Generate, Load, Loaded, LoadFailed
from briskgate.runners.download import find_model
from briskgate.runners.runner import Runner
from briskgate.telemetry.logs import configure_logging
from briskgate.worker.channel import Channel
from briskgate.worker.worker import Worker

LoadRunner = Callable[[Path, Load], Runner]
UNWIND_SECONDS = 1.0


def main(load_runner: LoadRunner) -> None:
    """The one argument is the descriptor of a socket to the gateway."""
    configure_logging()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_follow_gateway, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    with contextlib.suppress(ConnectionError):
        if worker := _load(channel, load_runner):
            gc.freeze()  # or a full collection of all that Numba imported stalls a step
            _serve(channel, worker)


def _follow_gateway() -> None:
    """Stdin closes when the gateway stops or is killed, and this notices even mid-download."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)  # unwinding removes a half-written cache file
    time.sleep(UNWIND_SECONDS)
    os._exit(0)


def _load(channel: Channel, load_runner: LoadRunner) -> Worker | None:
    (load,) = channel.receive(wait=True)
    if not isinstance(load, Load):
        raise TypeError(f"the first message was {load}")
    try:
        folder = find_model(load.model)
        runner = load_runner(folder, load)
    except StartupError as error:
        channel.send(LoadFailed(str(error)))
    except OSError as error:
        channel.send(LoadFailed(f"{error}. Is --cache-dir {load.cache_dir} writable, with room?"))
    except MemoryError as error:
        channel.send(LoadFailed(f"Out of memory: {error}. Try a lower --kv-cache-mb."))
    else:
        channel.send(Loaded(str(folder), runner.facts))
        return Worker(runner, load.step_tokens, load.max_batch)
    return None


def _serve(channel: Channel, worker: Worker) -> None:
    while True:
        for message in channel.receive(wait=worker.is_idle):
            if isinstance(message, Generate):
                worker.start(message)
            elif isinstance(message, Cancel):
                worker.stop(message.id)
        channel.send(worker.step())
