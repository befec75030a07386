"""Bills each request in memory, and sends the counts to the ledger once a second."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING

from briskgate.errors import UnavailableError
from briskgate.gateway.accounts.bill import Bill, Payer
from briskgate.gateway.accounts.budgets import Budget
from briskgate.gateway.accounts.counts import MONEY, today
from briskgate.gateway.accounts.report import Row, read_rows
from briskgate.gateway.accounts.terms import BUDGETS
from briskgate.gateway.cache.erasures import Erasures
from briskgate.gateway.events import Usage
from briskgate.settings import ModelEntry, Settings
from briskgate.settings.types import BILLIONTHS, by_tenant
from briskgate.store.contracts import StoreError
from briskgate.store.ledger import Account, Batch, Counts, Ledger, Split
from briskgate.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from briskgate.store.spool import Spool

log = logging.getLogger(__name__)

FLUSH_SECONDS = 1
BILLS_AT_ONCE = 200  # some milliseconds of work


class Accounts:
    def __init__(
        self, ledger: Ledger, spool: "Spool | None", erasures: Erasures, metrics: Metrics
    ) -> None:
        self.open_bills: set[Bill] = set()
        self._new: Counts = {}  # entered since the last batch was made
        self._named: dict[tuple[str, str], Payer] = {}  # the users in it, by tenant and name
        self._named_in_sent: list[Payer] = []  # until it is known that none was erased meanwhile
        self._ledger = ledger
        self._spool = spool
        self._erasures = erasures
        self._metrics = metrics
        self._writer = secrets.token_hex(8)
        self._serial = 0
        self._sending: list[Batch] = []  # until the ledger is known to have them
        self._ledger_turn = asyncio.Lock()
        self._flushing: asyncio.Task[None] | None = None
        self._has_warned = False
        self.budgets = [Budget(terms, ledger, self._writer, self._ledger_turn) for terms in BUDGETS]
        metrics.budget_used.read = self._shares_used

    def set_budgets(self, settings: Settings) -> None:
        for budget in self.budgets:
            scale = BILLIONTHS if budget.terms.unit == "spend" else 1
            budget.limits = by_tenant(getattr(settings, budget.terms.setting), scale)

    def require_tokens_left(self, tenant: str) -> None:
        """Money is not looked at so early, since the request may cost none."""
        self.budgets[0].require_some_left(tenant)

    def bill(self, payer: Payer, model: ModelEntry, most: Callable[[], Usage]) -> Bill:
        account = Account(today(), payer.tenant, model.served_name)
        return Bill(self, account, payer, model.price, most)

    def enter(self, account: Account, payer: Payer, change: dict[str, int]) -> None:
        accounts = [account]
        if payer.key:
            accounts.append(account._replace(by="key", who=payer.key))
        if payer.user and not self._is_erased(payer):
            accounts.append(account._replace(by="user", who=payer.user))
            self._named.setdefault((payer.tenant, payer.user), payer)
        for each in accounts:
            counts = self._new.get(each) or self._new.setdefault(each, Counter())
            for name, amount in change.items():
                counts[name] += amount

    async def forget_user(self, tenant: str, user: str) -> None:
        """Once the notice of the erasure is posted. Raises StoreError."""
        await self.flush()
        await self._ledger.forget_user(tenant, user)

    def measure(self, account: Account, counts: dict[str, int]) -> None:
        for name, amount in counts.items():
            if amount:
                series = self._metrics.by_tenant[name].labels(account.tenant, account.model)
                series.inc(amount / BILLIONTHS if name in MONEY else amount)

    async def report(
        self, tenant: str | None, first_day: str, last_day: str, by: Split | None
    ) -> AsyncIterator[list[Row]]:
        try:
            await self.flush()
            async for rows in read_rows(self._ledger, tenant, first_day, last_day, by):
                yield rows
        except StoreError:
            raise UnavailableError(
                "The store of usage is out of reach.", code="store_unavailable"
            ) from None

    async def flush(self) -> None:
        """Sends what has been counted so far. Raises StoreError."""
        await asyncio.shield(self._flush())

    async def start(self) -> None:
        if self._spool:
            self._sending = await asyncio.to_thread(self._spool.adopt)
        await self._flush_or_spool()
        self._flushing = asyncio.create_task(self._flush_now_and_then())

    async def close(self) -> None:
        if self._flushing:
            async with self._ledger_turn:  # a write to SQLite would go on if it were cancelled
                self._flushing.cancel()
            await asyncio.wait([self._flushing])
        if not await self._flush_or_spool(is_last=True):
            rows = [row for batch in self._unsent() for row in batch.counts.items()]
            if lost := sum(counts["requests"] for account, counts in rows if account.is_total):
                log.error("The usage of %d requests is lost, since its store is out of reach", lost)
        if self._spool:
            self._spool.close()

    async def _flush_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            for number, bill in enumerate(list(self.open_bills), 1):
                bill.accrue()
                if number % BILLS_AT_ONCE == 0:
                    await asyncio.sleep(0)
            await self._flush_or_spool()

    async def _flush_or_spool(self, *, is_last: bool = False) -> bool:
        """Says whether all the counts would now outlive this process."""
        try:
            await self._flush(is_last=is_last)
            self._has_warned = False
        except StoreError as error:
            self._metrics.store_errors.labels("usage").inc()
            if not self._has_warned:
                log.warning("Usage is kept here until its store is back. %s", error)
            self._has_warned = True
        async with self._ledger_turn:
            unsent = self._unsent() if self._has_warned else []
            return await self._spool.keep(unsent) if self._spool else not unsent

    async def _flush(self, *, is_last: bool = False) -> None:
        """Raises StoreError. What it could not send is sent by the next call."""
        async with self._ledger_turn:
            is_cut_off = False
            try:
                await self._send()
                if self._new:
                    self._serial += 1
                    self._sending = [Batch(self._writer, self._serial, self._new)]
                    self._named_in_sent += self._named.values()
                    self._new = {}
                    self._named = {}
                    await self._send()
                await self._forget_the_erased()
                for budget in self.budgets:
                    await budget.renew(is_last=is_last)
            except StoreError:
                is_cut_off = True
                raise
            finally:
                for budget in self.budgets:
                    budget.is_cut_off = is_cut_off

    async def _send(self) -> None:
        while self._sending:
            await self._ledger.add(self._sending[0])
            batch = self._sending.pop(0)
            if batch.writer == self._writer:
                for budget in self.budgets:
                    budget.note_sent(batch.counts)

    async def _forget_the_erased(self) -> None:
        """An erasure posts its notice and then looks for the name, and a name is written and then
        looks for a notice, so one of the two always sees the other."""
        if self._named_in_sent:
            await self._erasures.catch_up()
            for payer in list(filter(self._is_erased, self._named_in_sent)):
                await self._ledger.forget_user(payer.tenant, payer.user)
            self._named_in_sent = []

    def _is_erased(self, payer: Payer) -> bool:
        erasures = self._erasures
        return erasures.is_erased(erasures.owners(payer.tenant, [payer.user], payer.mark))

    def _shares_used(self) -> Iterator[tuple[tuple[str, ...], float]]:
        for budget in self.budgets:
            for tenant, share in budget.shares_used():
                yield (tenant, budget.terms.setting), share

    def _unsent(self) -> list[Batch]:
        """The new counts have the serial that they will be sent with, so they too count once."""
        new = [Batch(self._writer, self._serial + 1, self._new)] if self._new else []
        return self._sending + new
