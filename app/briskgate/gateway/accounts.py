"""What each tenant uses, by day and model, and its budget for the day."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping

from briskgate.errors import OverloadedError, UnavailableError
from briskgate.gateway.events import Usage
from briskgate.settings import ModelEntry
from briskgate.store.contracts import Account, Counts, Ledger, StoreError
from briskgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

FLUSH_SECONDS = 1
DAY_SECONDS = 86400
BILLIONTHS = 10**9  # money is counted in these, so that sums are exact
MOST_TOKENS = 10**8  # of one request. An upstream can claim anything
TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")
COUNTS = ("requests", "cache_hits", *TOKENS)
MONEY = ("cost", "saved_cost")
Row = dict[str, str | int | float]


class Accounts:
    """A request only adds to counts in memory. They go to the ledger once a second."""

    def __init__(self, ledger: Ledger, metrics: Metrics) -> None:
        self.budgets: Mapping[str, int] = {}  # tokens a day by tenant, where "" is any other
        self._ledger = ledger
        self._metrics = metrics
        self._writer = secrets.token_hex(8)
        self._serial = 0
        self._new: Counts = {}
        self._sending: Counts = {}  # until the ledger is known to have them
        self._tokens: Counter[tuple[str, str]] = Counter()  # by day and tenant, on all replicas
        self._lock = asyncio.Lock()
        self._flushing: asyncio.Task[None] | None = None
        self._is_failing = False

    def require_budget(self, tenant: str) -> None:
        budget = self.budgets.get(tenant, self.budgets.get(""))
        if not budget or self._tokens[_today(), tenant] < budget:
            return
        seconds = DAY_SECONDS - time.time() % DAY_SECONDS
        end = time.strftime("%Y-%m-%d", time.gmtime(time.time() + DAY_SECONDS))
        raise OverloadedError(
            f"The budget of {budget:,} tokens a day is used up. It starts again at {end} "
            f"00:00 UTC, in {seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min.",
            code="daily_budget_exceeded",
            forbid_retry=True,
            retry_seconds=seconds,
        )

    def record(self, tenant: str, model: ModelEntry, usage: Usage, saved: Usage | None) -> None:
        """`saved` is the part of `usage` that came from our own caches, and so cost nothing."""
        counts = _counts(model, usage, saved or Usage())
        account = Account(_today(), tenant, model.served_name)
        self._new.setdefault(account, Counter()).update(counts)
        self._tokens[account.day, tenant] += _charged(counts)
        for name, amount in counts.items():
            family = self._metrics.by_tenant[name]
            family.labels(tenant, account.model).inc(
                amount / BILLIONTHS if name in MONEY else amount
            )

    async def report(self, tenant: str | None, first_day: str, last_day: str) -> list[Row]:
        try:
            await asyncio.shield(self.flush())
            counts = await self._ledger.read(first_day, last_day)
        except StoreError:
            raise UnavailableError(
                "The store of usage is out of reach.", code="store_unavailable"
            ) from None
        return await asyncio.to_thread(to_rows, counts, tenant)

    async def flush(self) -> None:
        """Raises StoreError. What it could not send is sent by the next call."""
        async with self._lock:
            if self._sending:
                await self._send()
            if self._new:
                self._sending = self._new
                self._new = {}
                self._serial += 1
                await self._send()
            if self.budgets:
                stored = await self._ledger.read(_today(), _today())
                self._tokens = _tokens_by_tenant([*stored.items(), *self._new.items()])

    async def start(self) -> None:
        await self._flush_or_warn()  # which reads what the budgets have left
        self._flushing = asyncio.create_task(self._flush_now_and_then())

    async def close(self) -> None:
        if self._flushing:
            async with self._lock:  # a write to SQLite would go on if it were cancelled
                self._flushing.cancel()
            await asyncio.wait([self._flushing])
        with contextlib.suppress(StoreError):
            await self.flush()
        if lost := sum(each["requests"] for each in (*self._sending.values(), *self._new.values())):
            log.error("The usage of %d requests is lost, since its store is out of reach", lost)

    async def _send(self) -> None:
        await self._ledger.add(self._writer, self._serial, self._sending)
        self._sending = {}

    async def _flush_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            await self._flush_or_warn()

    async def _flush_or_warn(self) -> None:
        try:
            await self.flush()
            self._is_failing = False
        except StoreError as error:
            self._metrics.store_errors.labels("usage").inc()
            if not self._is_failing:
                log.warning("Usage is kept in memory until its store is back. %s", error)
            self._is_failing = True


def to_rows(counts: Counts, tenant: str | None) -> list[Row]:
    """In order of day, tenant and model. A tenant of None is any."""
    return [
        account._asdict()
        | {name: counts[account][name] for name in COUNTS}
        | {name: counts[account][name] / BILLIONTHS for name in MONEY}
        for account in sorted(counts)
        if tenant in (None, account.tenant)
    ]


def _counts(model: ModelEntry, usage: Usage, saved: Usage) -> dict[str, int]:
    def tokens_of(usage: Usage) -> list[int]:
        given = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        return [min(max(0, each), MOST_TOKENS) for each in given]

    def cost_of(prompt: int, cached: int, completion: int) -> int:
        price = model.price
        cached_price = price.input if price.cached_input is None else price.cached_input
        total = max(0, prompt - cached) * price.input + cached * cached_price
        return round((total + completion * price.output) * BILLIONTHS / 10**6)

    prompt, cached, completion = tokens_of(usage)
    saved_prompt, saved_cached, saved_completion = tokens_of(saved)
    saved_cost = cost_of(saved_prompt, saved_cached, saved_completion)
    return {
        "requests": 1,
        "cache_hits": int(saved == usage != Usage()),
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "completion_tokens": completion,
        "saved_tokens": saved_prompt + saved_completion,
        "cost": cost_of(prompt, cached, completion) - saved_cost,
        "saved_cost": saved_cost,
    }


def _charged(counts: Mapping[str, int]) -> int:
    return counts["prompt_tokens"] + counts["completion_tokens"]


def _tokens_by_tenant(accounts: Iterable[tuple[Account, Counter[str]]]) -> Counter[tuple[str, str]]:
    tokens: Counter[tuple[str, str]] = Counter()
    for (day, tenant, _), counts in accounts:
        tokens[day, tenant] += _charged(counts)
    return tokens


def _today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())
