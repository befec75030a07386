"""A forked gateway's workers and fronts, which are forked too. A gateway has threads by the time
it wants one, so it asks a nursery: a copy of itself from before it had any."""

import asyncio
import contextlib
import json
import logging
import os
import runpy
import select
import signal
import socket
import sys
import traceback

from briskgate.api.processes import parent
from briskgate.pool import process

MAX_REQUEST_BYTES = 2**20
MAX_DESCRIPTORS = 8


def fork_workers():
    """Call it while this process has one thread."""
    ours, theirs = socket.socketpair()
    if not os.fork():
        ours.close()
        _run_and_exit(_nurse, theirs)
    theirs.close()
    start_process = asyncio.create_subprocess_exec

    async def start(*command, **options):
        for known in (process.COMMAND, parent.COMMAND):
            if list(command[: len(known)]) == known:
                argv = command[len(known) - 1 :]
                env = dict(options.get("env", os.environ))
                return await ForkedWorker().start(ours, argv, env, options["pass_fds"])
        return await start_process(*command, **options)

    asyncio.create_subprocess_exec = start


class ForkedWorker:
    """Like `asyncio.subprocess.Process`."""

    returncode = None

    async def start(self, nursery, argv, env, passed):
        """`argv` is a module, the numbers of the descriptors in `passed`, and other arguments."""
        status, theirs = socket.socketpair()
        stdin, self.stdin = socket.socketpair()
        with theirs, stdin:
            request = json.dumps([argv, env]).encode()
            socket.send_fds(nursery, [request], [theirs.fileno(), stdin.fileno(), *passed])
        self.pid = _receive_number(status)  # which also keeps the nursery's requests apart
        self._ended = asyncio.Event()
        asyncio.get_running_loop().add_reader(status.fileno(), self._note_end, status)
        return self

    def _note_end(self, status):
        asyncio.get_running_loop().remove_reader(status.fileno())
        with status:
            self.returncode = _receive_number(status)
        self._ended.set()

    async def wait(self):
        await self._ended.wait()
        return self.returncode

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


def _nurse(gateway):
    """Tells the gateway each worker's pid, and later how it ended."""
    os.setsid()
    workers = {}  # by a pipe that closes when the worker ends
    while True:
        ready, _, _ = select.select([gateway, *workers], [], [])
        for pipe in set(ready) - {gateway}:
            pid, status = workers.pop(pipe)
            _send_number(status, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(status)
            os.close(pipe)
        if gateway in ready:
            request, descriptors, *_ = socket.recv_fds(gateway, MAX_REQUEST_BYTES, MAX_DESCRIPTORS)
            if not request:
                return
            status, stdin, *passed = descriptors
            pipe, held = os.pipe()
            if not (pid := os.fork()):
                gateway.close()
                _run_and_exit(_work, *json.loads(request), stdin, passed)
            for each in (held, stdin, *passed):
                os.close(each)
            workers[pipe] = pid, status
            _send_number(status, pid)


def _work(argv, env, stdin, passed):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    os.dup2(stdin, sys.stdin.fileno())
    sys.argv = [argv[0], *map(str, passed), *argv[1 + len(passed) :]]
    runpy.run_module(argv[0], run_name="__main__")


def _run_and_exit(function, *arguments):
    """A fork must not return into its parent's code."""
    code = 0
    try:
        function(*arguments)
    except SystemExit as error:
        code = error.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    finally:
        logging.shutdown()
        os._exit(code)


def _send_number(descriptor, number):
    with contextlib.suppress(ConnectionError):  # the gateway was killed
        os.write(descriptor, number.to_bytes(4, signed=True))


def _receive_number(connection):
    return int.from_bytes(connection.recv(4, socket.MSG_WAITALL), signed=True)
