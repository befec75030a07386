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
from typing import cast

from msgspec.structs import replace

from briskgate.errors import StartupError
from briskgate.heap import trim_heap
from briskgate.protocol import (
    Cancel,
    Forget,
    Generate,
    Load,
    Loaded,
    LoadFailed,
    Plan,
    Planned,
    Profiling,
    Sibling,
    Source,
    Working,
)
from briskgate.runners.constraint import Grammars
from briskgate.runners.loader import load_pooling_runner
from briskgate.runners.runner import ReportsProgress, Runner
from briskgate.telemetry import logs
from briskgate.telemetry.profiler import start_profiler
from briskgate.worker.background import Background
from briskgate.worker.channel import Channel
from briskgate.worker.pooling import PoolingWorker
from briskgate.worker.worker import Worker

Planner = Callable[[Load], Planned]
Loader = Callable[[Load, Source, Plan], tuple[Runner, Plan]]
UNWIND_SECONDS = 2.0


def main(planner: Planner, loader: Loader) -> None:
    """The one argument is the descriptor of a socket to the gateway."""
    logs.configure_logging()
    signal.signal(signal.SIGTERM, _unwind)
    sys.unraisablehook = _unwind_again
    threading.Thread(target=_follow_gateway, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    worker = None
    with contextlib.suppress(SystemExit):
        with contextlib.suppress(ConnectionError):
            if worker := _load(channel, planner, loader):
                gc.freeze()  # or a full collection of all that Numba imported stalls a step
                trim_heap()
                _serve(channel, worker)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if worker:
        worker.close()


def _unwind(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second would break into the cleaning up
    sys.exit()


def _unwind_again(swallowed: "sys.UnraisableHookArgs") -> None:
    """An exit cannot pass through a finalizer, or one of LLVM's callbacks."""
    if swallowed.exc_type is SystemExit:
        signal.signal(signal.SIGTERM, _unwind)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        sys.__unraisablehook__(swallowed)


def _follow_gateway() -> None:
    """Stdin closes when the gateway stops or is killed, and this notices even mid-download."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)  # unwinding removes a half-written cache file
    time.sleep(UNWIND_SECONDS)
    os._exit(0)


def _load(channel: Channel, planner: Planner, loader: Loader) -> Worker | PoolingWorker | None:
    while True:
        (load,) = channel.receive(wait=True)
        if not isinstance(load, Load):
            raise TypeError(f"{load} came before a model was loaded")
        try:
            if load.source and load.plan and not load.lora:
                worker, loaded = _make_worker(load, load.source, load.plan, channel, loader)
                logs.writer.flush()
                channel.send(loaded)
                return worker
            channel.send(planner(load))
            continue
        except StartupError as error:
            reason = str(error)
        except OSError as error:
            reason = f"{error}. Is --cache-dir {load.cache_dir} writable, with room?"
        except MemoryError as error:
            reason = f"Out of memory: {error}. Try a lower --kv-cache-mb."
        channel.send(LoadFailed(reason))
        return None


def _make_worker(
    load: Load, source: Source, plan: Plan, channel: Channel, loader: Loader
) -> tuple[Worker | PoolingWorker, Loaded]:
    if plan.task != "generate":
        pooling_runner = load_pooling_runner(load, source, plan)
        _report_progress(pooling_runner, channel)
        return PoolingWorker(pooling_runner, channel.send), Loaded(plan, pooling_runner.facts)
    runner, plan = loader(load, source, plan)
    _report_progress(runner, channel)
    facts = runner.facts
    draft_runner = None
    if draft := plan.draft:
        draft_runner = _load_draft(draft, loader)
        facts = replace(facts, draft_model=draft.model, draft=draft_runner.facts)
    grammars = Grammars(Path(source.tokenizer_folder))
    load = replace(load, step_tokens=plan.step_tokens or load.step_tokens)
    worker = Worker(runner, load, grammars, Background(channel.wake), draft_runner, channel.send)
    if load.context_store and runner.facts.batching:
        worker.share_context(load.context_store)
    return worker, Loaded(plan, facts)


def _report_progress(runner: object, channel: Channel) -> None:
    """The gateway kills a worker that is silent for `step_timeout`."""
    if isinstance(runner, ReportsProgress):
        runner.report_progress(lambda: channel.send(Working()))


def _load_draft(draft: Load, loader: Loader) -> Runner:
    try:
        return loader(draft, cast(Source, draft.source), cast(Plan, draft.plan))[0]
    except StartupError as error:
        raise StartupError(f"The draft model {draft.model}: {error}") from None


def _serve(channel: Channel, worker: Worker | PoolingWorker) -> None:
    stop_profiler = None
    while True:
        if worker.is_idle:
            channel.wait()
        for message in channel.receive(wait=False):
            if isinstance(message, Generate):
                worker.start(message)
            elif isinstance(message, Sibling) and isinstance(worker, Worker):
                worker.start_sibling(message)
            elif isinstance(message, Cancel):
                worker.stop(message.id)
            elif isinstance(message, Forget) and isinstance(worker, Worker):
                worker.forget(message.pattern)
            elif isinstance(message, Profiling):
                if stop_profiler:
                    channel.send(stop_profiler()())
                stop_profiler = start_profiler() if message.is_on else None
        channel.send(worker.step(channel.has_mail))
