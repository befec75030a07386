"""`briskgate` forked from a process that has done its imports, which are most of a start's cost."""

import contextlib
import logging
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from briskgate.cli import main
from briskgate.pool import process
from tests.support.forked_workers import fork_workers

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


class ForkedCommand:
    """Like `subprocess.Popen`. The process has a session of its own. Its workers run the module
    that ends the command `worker`."""

    def __init__(self, arguments, *, cwd, env, log, worker):
        self.args = arguments
        with contextlib.chdir(Path(__file__).parents[2]):  # where it finds what to preload
            multiprocessing.forkserver.ensure_running()
        self._process = CONTEXT.Process(
            target=_run, args=(arguments, cwd, env, log, worker), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def children(self):
        """As a real gateway would have them: the nursery's in place of the nursery."""
        direct = psutil.Process(self.pid).children()
        nursery = min(direct, key=psutil.Process.create_time)
        return nursery.children() + [each for each in direct if each != nursery]

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):  # reaped, but not yet reported
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, cwd, env, log, worker):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["briskgate", *arguments]
    process.COMMAND = worker
    fork_workers()
    try:
        main()
    finally:
        logging.shutdown()  # as an exit does, but not that of a forked process
