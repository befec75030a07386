"""Tries schemas out in processes of their own, which can be killed if one takes too long."""

import asyncio
import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field

from cachetools import TLRUCache

from briskgate.errors import GenerationError, InvalidRequestError, OverloadedError
from briskgate.fairness import FairSemaphore
from briskgate.gateway.offload import offload
from briskgate.gateway.prompt.structure.check_process import CheckerDiedError, CheckProcess
from briskgate.hashing import digest
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

QUICK_SECONDS = 0.2
CHECK_SECONDS = 2.0
# Each of these is for one tenant.
QUICK_PROCESSES = 3
SLOW_PROCESSES = 1
MAX_PENDING = 128
REMEMBERED = 4096

TOO_SLOW = f"it takes over {CHECK_SECONDS:g} s to compile"
TOO_LARGE = "it is too large to compile"
FORGIVEN_SECONDS = 30  # for those two, since the state of the machine may have been to blame


def _remember_until(_key: str, problem: str, now: float) -> float:
    return now + FORGIVEN_SECONDS if problem in (TOO_SLOW, TOO_LARGE) else math.inf


@dataclass
class _Memory:
    """One tenant's schemas, by their digests. A sound schema has the problem ""."""

    problems: TLRUCache[str, str] = field(
        default_factory=lambda: TLRUCache(REMEMBERED, _remember_until)
    )
    pending: dict[str, asyncio.Task[str]] = field(default_factory=dict)


class SchemaChecker:
    """A schema gets a quick try, and then a long one in a lane of its own, so that slow schemas
    queue only behind each other. A check goes on if its request leaves, for the next to use."""

    def __init__(self) -> None:
        self._memories = defaultdict[str, _Memory](_Memory)
        self._idle: list[CheckProcess] = []
        self._lanes = {
            QUICK_SECONDS: FairSemaphore(QUICK_PROCESSES),
            CHECK_SECONDS: FairSemaphore(SLOW_PROCESSES),
        }

    async def check(self, tenant: str, grammars: dict[str, str]) -> None:
        """Raises InvalidRequestError for the first that llguidance cannot compile."""
        for param, grammar in grammars.items():
            if problem := await self._find_problem(tenant, await offload(digest, grammar), grammar):
                message = f"{param}: the schema cannot be used: {problem}."
                raise InvalidRequestError(message, param=param, code="invalid_json_schema")

    async def close(self) -> None:
        pending = [task for memory in self._memories.values() for task in memory.pending.values()]
        await cancel_all(pending)
        while self._idle:
            await self._idle.pop().end()

    async def _find_problem(self, tenant: str, key: str, grammar: str) -> str:
        memory = self._memories[tenant]
        if (problem := memory.problems.get(key)) is not None:
            return problem
        if key not in memory.pending:
            if len(memory.pending) == MAX_PENDING:
                raise OverloadedError("Too many new schemas at once.", code="queue_full")
            memory.pending[key] = asyncio.create_task(self._settle(tenant, key, grammar))
        return await asyncio.shield(memory.pending[key])

    async def _settle(self, tenant: str, key: str, grammar: str) -> str:
        memory = self._memories[tenant]
        try:
            for seconds, lane in self._lanes.items():
                async with lane.turn(tenant):
                    if (problem := await self._try_twice(grammar, seconds)) != TOO_SLOW:
                        break
        finally:
            del memory.pending[key]
        memory.problems[key] = problem
        return problem

    async def _try_twice(self, grammar: str, seconds: float) -> str:
        """A death is blamed on the schema only if it exhausts a new process too."""
        self._idle = [each for each in self._idle if each.is_alive]
        try:
            return await self._try_out(grammar, seconds, self._idle.pop() if self._idle else None)
        except CheckerDiedError as first:
            was_exhausted = first.is_exhausted
        try:
            return await self._try_out(grammar, seconds, None)
        except CheckerDiedError as second:
            if was_exhausted and second.is_exhausted:
                return TOO_LARGE
            log.error("The schema checker failed twice: %s", second)
            raise GenerationError(
                "The schema could not be checked. The server's log has the cause.",
                code="checker_failed",
            ) from None

    async def _try_out(self, grammar: str, seconds: float, idle: CheckProcess | None) -> str:
        process = idle or await CheckProcess.start()
        try:
            problem = await process.find_problem(grammar, seconds)
        except TimeoutError:
            return TOO_SLOW
        self._idle.append(process)
        return problem
