"""`briskgate` forked from a process that has done its imports, which are most of a start's cost."""

import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys

from briskgate.cli import main
from briskgate.pool import process

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["briskgate.cli", "briskgate.api.server", "briskgate.gateway.assembly", "uvloop"]
)


class ForkedCommand:
    """Like `subprocess.Popen`. The process has a session of its own, and starts its workers
    as the real one does, with the command `worker`."""

    def __init__(self, arguments, *, cwd, env, log, worker):
        self.args = arguments
        self._process = CONTEXT.Process(
            target=_run, args=(arguments, cwd, env, log, worker), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, cwd, env, log, worker):
    gc.freeze()  # or a collection would copy every page that it shares with its parent
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["briskgate", *arguments]
    process.COMMAND = worker
    try:
        main()
    finally:
        logging.shutdown()  # as an exit does, but not that of a forked process
