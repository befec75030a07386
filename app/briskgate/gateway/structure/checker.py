"""Tries schemas out in processes of their own, which can be killed if one takes too long."""

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process

import msgspec

from briskgate.errors import InvalidRequestError
from briskgate.hashing import digest

COMMAND = [sys.executable, "-P", "-m", "briskgate.gateway.structure.check"]
PROCESSES = 4
CHECK_SECONDS = 2.0
REMEMBERED = 4096


class SchemaChecker:
    def __init__(self) -> None:
        self._problems: dict[str, str] = {}  # by digest; "" if there is none
        self._idle: list[Process] = []
        self._turns = asyncio.Semaphore(PROCESSES)

    async def check(self, rules: dict[str, str]) -> None:
        """Raises InvalidRequestError for the first that llguidance cannot compile."""
        for field, rule in rules.items():
            if (problem := self._problems.get(key := digest(rule))) is None:
                problem = await self._try_out(rule, field)
                if len(self._problems) == REMEMBERED:
                    self._problems.clear()
                self._problems[key] = problem
            if problem:
                raise _refusal(field, problem)

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _try_out(self, rule: str, field: str) -> str:
        async with self._turns:
            self._idle = [each for each in self._idle if each.returncode is None]
            process, answer = self._idle.pop() if self._idle else await _start(), b""
            try:
                async with asyncio.timeout(CHECK_SECONDS):
                    answer = await _ask(process, rule)
            except TimeoutError:  # not remembered, since a busy machine could be to blame
                raise _refusal(field, f"it takes over {CHECK_SECONDS:g} s to compile") from None
            finally:
                if answer:
                    self._idle.append(process)
                else:
                    await _end(process)
        if not answer:
            raise _refusal(field, "it is too deep or too large to compile")
        return msgspec.json.decode(answer, type=str)


async def _start() -> Process:
    process = await asyncio.create_subprocess_exec(
        *COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
    )
    await _ask(process, '""')  # so that its imports are not timed
    return process


async def _ask(process: Process, rule: str) -> bytes:
    """Empty if the process has died."""
    if not (process.stdin and process.stdout) or process.stdin.is_closing():
        return b""
    process.stdin.write(f"{rule}\n".encode())
    return await process.stdout.readline()


async def _end(process: Process) -> None:
    if process.returncode is None:
        process.kill()
    await process.wait()


def _refusal(field: str, problem: str) -> InvalidRequestError:
    message = f"{field}: the schema cannot be used: {problem}."
    return InvalidRequestError(message, param=field, code="invalid_json_schema")
