"""Requests and tokens per minute, for each tenant."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from briskgate.errors import OverloadedError, UnavailableError
from briskgate.gateway.offload import offload
from briskgate.link import Link
from briskgate.store.breaker import Breaker
from briskgate.store.contracts import StoreError
from briskgate.telemetry.trace import Timed

Draw = tuple[str, int, float]  # kind, the bucket's size, amount


class Chargeable(Protocol):
    def guess_prompt_tokens(self) -> int: ...


class Buckets(Protocol):
    """Kept outside this process. Its calls raise StoreError."""

    async def draw(
        self, tenant: str, draws: Sequence[Draw], *, force: bool
    ) -> tuple[bool, list[float]]: ...

    async def probe(self) -> None: ...


class ParentsBuckets:
    """For a server of several processes that has no Redis."""

    def __init__(self, parent: Link) -> None:
        self._parent = parent

    async def draw(
        self, tenant: str, draws: Sequence[Draw], *, force: bool
    ) -> tuple[bool, list[float]]:
        try:
            is_allowed, levels = await self._parent.call("draw", tenant, draws, force)
        except UnavailableError as error:
            raise StoreError("The parent process has gone.") from error
        return is_allowed, levels

    async def probe(self) -> None:
        """A front ends with its parent, so there is nothing to wait for."""


class Allowance(NamedTuple):
    """A bucket that holds a minute's worth, refills evenly, and can be overdrawn."""

    kind: str  # "requests", "tokens" or "history-calls"
    limit: int
    level: float

    def seconds_until(self, level: float) -> float:
        return max(0.0, (level - self.level) * 60 / self.limit)


class RateLimitedError(OverloadedError):
    def __init__(self, allowances: list[Allowance]) -> None:
        spent = max(allowances, key=lambda allowance: allowance.seconds_until(1))
        self.allowances = allowances
        wait = spent.seconds_until(1)
        super().__init__(
            f"The limit of {spent.limit:,} {spent.kind.replace('-', ' ')} a minute is used up. "
            f"Try again in {wait:.1f} s.",
            code="rate_limit_exceeded",
            retry_seconds=wait,
        )


class Charge:
    """What one request has taken from its tenant's limits."""

    def __init__(
        self, limiter: "Limiter", tenant: str, tokens: int, allowances: list[Allowance]
    ) -> None:
        self.allowances = allowances
        self._limiter = limiter
        self._tenant = tenant
        self._tokens = tokens
        self._is_open = bool(allowances)

    def settle(self, used_tokens: int) -> None:
        """Replaces the guess by the true count. Only the first call has an effect."""
        if self._is_open:
            self._is_open = False
            self._limiter.adjust(self._tenant, used_tokens - self._tokens)


class Limiter:
    """Counts here as well as in Redis, so that it has something to go on while Redis is down."""

    def __init__(self, shared: Buckets | None) -> None:
        # By kind and then by tenant, where "" is any other.
        self.limits: Mapping[str, Mapping[str, int]] = {}
        self._shared = shared
        self._breaker = Breaker(shared.probe, "shared count of rate limits") if shared else None
        self._local: dict[tuple[str, str], tuple[float, float]] = {}  # a level, and its time
        self._settling: set[asyncio.Task[object]] = set()

    @contextlib.asynccontextmanager
    async def charge(self, tenant: str, request: Chargeable) -> AsyncIterator[Charge]:
        """Takes one request and a guess at its prompt's tokens, or raises RateLimitedError.

        Unless the charge has been settled by the way out, a request that was refused gets its
        guess back. One whose client left does not, since work on its prompt had begun.
        """
        guess = 0
        allowances = []
        if self._draws(tenant, requests=0, tokens=0):
            guess = await offload(request.guess_prompt_tokens)
            allowances = await self._admit(tenant, self._draws(tenant, requests=1, tokens=guess))
        charge = Charge(self, tenant, guess, allowances)
        try:
            yield charge
        except asyncio.CancelledError:
            charge.settle(guess)
            raise
        finally:
            charge.settle(0)

    async def count_history_call(self, tenant: str) -> None:
        """Raises RateLimitedError. These calls have a bucket of their own, as large as that of
        requests, so that reading a conversation never uses up the right to chat."""
        for _, size, amount in self._draws(tenant, requests=1):
            await self._admit(tenant, [("history-calls", size, amount)])

    def adjust(self, tenant: str, tokens: int) -> None:
        """Takes so many more tokens, or gives some back, in the background."""
        if draws := self._draws(tenant, tokens=tokens):
            task: asyncio.Task[object] = asyncio.create_task(self.draw(tenant, draws, force=True))
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._settling)
        if self._breaker:
            await self._breaker.close()

    async def _admit(self, tenant: str, draws: list[Draw]) -> list[Allowance]:
        with Timed("store"):
            is_allowed, levels = await self.draw(tenant, draws, force=False)
        allowances = [
            Allowance(*draw[:2], level) for draw, level in zip(draws, levels, strict=True)
        ]
        if not is_allowed:
            raise RateLimitedError(allowances)
        return allowances

    def _draws(self, tenant: str, **amounts: int) -> list[Draw]:
        sizes = {kind: each.get(tenant, each.get("")) for kind, each in self.limits.items()}
        return [(kind, size, amount) for kind, amount in amounts.items() if (size := sizes[kind])]

    async def draw(
        self, tenant: str, draws: Sequence[Draw], *, force: bool
    ) -> tuple[bool, list[float]]:
        if self._shared and self._breaker:
            with contextlib.suppress(StoreError), self._breaker.guard():
                is_allowed, levels = await self._shared.draw(tenant, draws, force=force)
                self._note(tenant, draws, levels)
                return is_allowed, levels
        levels = [self._level(tenant, kind, size) for kind, size, _ in draws]
        if is_allowed := force or min(levels) >= 1:
            levels = [min(d[1], level - d[2]) for d, level in zip(draws, levels, strict=True)]
            self._note(tenant, draws, levels)
        return is_allowed, levels

    def _level(self, tenant: str, kind: str, size: int) -> float:
        level, at = self._local.get((tenant, kind), (size, 0.0))
        return min(size, level + (time.monotonic() - at) * size / 60)

    def _note(self, tenant: str, draws: Sequence[Draw], levels: list[float]) -> None:
        for (kind, _, _), level in zip(draws, levels, strict=True):
            self._local[tenant, kind] = level, time.monotonic()
