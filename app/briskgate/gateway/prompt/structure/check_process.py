"""The gateway's handle on one process that tries schemas out."""

import asyncio
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from typing import Self

import msgspec

COMMAND = [sys.executable, "-P", "-m", "briskgate.gateway.prompt.structure.check"]
START_SECONDS = 20
# How llguidance ends when a schema takes more memory than the process may have, or more stack.
EXHAUSTION = (-signal.SIGABRT, -signal.SIGSEGV)


class CheckerDiedError(Exception):
    def __init__(self, cause: str, *, is_exhausted: bool = False) -> None:
        super().__init__(cause)
        self.is_exhausted = is_exhausted


class CheckProcess:
    def __init__(self, process: Process) -> None:
        self._process = process

    @classmethod
    async def start(cls) -> Self:
        """Returns once it has answered, so that no schema is charged with its imports."""
        try:
            started = cls(
                await asyncio.create_subprocess_exec(
                    *COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
                )
            )
            await started.find_problem('start: ""', START_SECONDS)
        except (OSError, CheckerDiedError) as error:  # a timeout is an OSError
            raise CheckerDiedError(f"it did not start ({error!r})") from None
        return started

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def find_problem(self, grammar: str, seconds: float) -> str:
        """It is "" for a sound grammar. After TimeoutError or any other, the process has ended."""
        process = self._process
        try:
            async with asyncio.timeout(seconds):
                if answer := await self._ask(grammar):
                    return msgspec.json.decode(answer, type=str)
                status = await process.wait()
            raise CheckerDiedError(f"it ended with {status}", is_exhausted=status in EXHAUSTION)
        except BaseException:
            await self.end()
            raise

    async def end(self) -> None:
        if self.is_alive:
            self._process.kill()
        await self._process.wait()

    async def _ask(self, grammar: str) -> bytes:
        """Empty if the process has died."""
        process = self._process
        if not (process.stdin and process.stdout) or process.stdin.is_closing():
            return b""
        process.stdin.write(msgspec.json.encode(grammar) + b"\n")
        return await process.stdout.readline()
