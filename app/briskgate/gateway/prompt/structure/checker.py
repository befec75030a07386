"""Tries schemas out in processes of their own, which can be killed if one takes too long."""

import asyncio
import math
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process

import msgspec
from cachetools import TLRUCache

from briskgate.errors import InvalidRequestError, OverloadedError
from briskgate.hashing import digest

COMMAND = [sys.executable, "-P", "-m", "briskgate.gateway.prompt.structure.check"]
QUICK_SECONDS = 0.2
CHECK_SECONDS = 2.0
QUICK_PROCESSES = 4
SLOW_PROCESSES = 2
MAX_PENDING = 128
REMEMBERED = 4096
TOO_SLOW = f"it takes over {CHECK_SECONDS:g} s to compile"
FORGIVEN_SECONDS = 30  # a busy machine may have been to blame


class SchemaChecker:
    """A schema gets a quick try, and then a long one in a lane of its own, so that slow schemas
    queue only behind each other. A check goes on if its request leaves, for the next to use."""

    def __init__(self) -> None:
        # By the schema's digest. A sound schema has the problem "".
        self._problems: TLRUCache[str, str] = TLRUCache(REMEMBERED, _remember_until)
        self._pending: dict[str, asyncio.Task[str]] = {}
        self._idle: list[Process] = []
        self._lanes = {
            QUICK_SECONDS: asyncio.Semaphore(QUICK_PROCESSES),
            CHECK_SECONDS: asyncio.Semaphore(SLOW_PROCESSES),
        }

    async def check(self, rules: dict[str, str]) -> None:
        """Raises InvalidRequestError for the first that llguidance cannot compile."""
        for field, rule in rules.items():
            if (problem := self._problems.get(key := digest(rule))) is None:
                if key not in self._pending:
                    if len(self._pending) == MAX_PENDING:
                        raise OverloadedError("Too many new schemas at once.", code="queue_full")
                    self._pending[key] = asyncio.create_task(self._settle(key, rule))
                problem = await asyncio.shield(self._pending[key])
            if problem:
                message = f"{field}: the schema cannot be used: {problem}."
                raise InvalidRequestError(message, param=field, code="invalid_json_schema")

    async def close(self) -> None:
        for task in self._pending.values():
            task.cancel()
        await asyncio.gather(*self._pending.values(), return_exceptions=True)
        while self._idle:
            await _end(self._idle.pop())

    async def _settle(self, key: str, rule: str) -> str:
        try:
            for seconds, lane in self._lanes.items():
                async with lane:
                    if (problem := await self._try_out(rule, seconds)) != TOO_SLOW:
                        break
        finally:
            del self._pending[key]
        self._problems[key] = problem
        return problem

    async def _try_out(self, rule: str, seconds: float) -> str:
        self._idle = [each for each in self._idle if each.returncode is None]
        is_new = not self._idle
        answer = b""
        process = await _start() if is_new else self._idle.pop()
        try:
            if is_new:
                await _ask(process, '""')  # so that its imports are not timed
            async with asyncio.timeout(seconds):
                answer = await _ask(process, rule)
        except TimeoutError:
            return TOO_SLOW
        finally:
            if answer:
                self._idle.append(process)
            else:
                await _end(process)
        return msgspec.json.decode(answer, type=str) if answer else "it is too large to compile"


def _remember_until(_key: str, problem: str, now: float) -> float:
    return now + FORGIVEN_SECONDS if problem == TOO_SLOW else math.inf


async def _start() -> Process:
    return await asyncio.create_subprocess_exec(
        *COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
    )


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
