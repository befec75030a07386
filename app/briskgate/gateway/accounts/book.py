"""Bills each request in memory, and sends the counts to the ledger once a second."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from briskgate.errors import UnavailableError
from briskgate.gateway.accounts.budgets import Balance, Budgets
from briskgate.gateway.accounts.counts import BILLIONTHS, MONEY, Row, count_request, to_rows, today
from briskgate.gateway.generation import Owed
from briskgate.gateway.offload import offload
from briskgate.settings import ModelEntry
from briskgate.settings.schema import Price
from briskgate.store.contracts import StoreError
from briskgate.store.ledger import Account, Batch, Counts, Ledger, charged_tokens
from briskgate.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from briskgate.store.spool import Spool

log = logging.getLogger(__name__)

FLUSH_SECONDS = 1
BILLS_AT_ONCE = 200  # some milliseconds of work


class Bill:
    """What one request owes. While it is open, each flush enters what it owes so far, so that a
    crash loses little of a long reply."""

    def __init__(
        self, accounts: "Accounts", account: Account, price: Price, balance: Balance, reserved: int
    ) -> None:
        self.read: Callable[[], Owed] | None = None  # set once its work has begun
        self._accounts = accounts
        self._account = account
        self._price = price
        self._balance = balance
        self._reserved = reserved
        self._entered: Counter[str] = Counter()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """Unless it has been settled, its request was refused or got no token, and owes nothing."""
        self.settle(None)

    def accrue(self) -> None:
        if self.read:
            self._enter(count_request(self._price, *self.read()), self._reserved)

    def settle(self, owed: Owed | None) -> None:
        """A second call is ignored."""
        if self in self._accounts.open_bills:
            self._accounts.open_bills.remove(self)
            self.read = None
            counts = count_request(self._price, *owed) if owed else dict.fromkeys(self._entered, 0)
            self._enter(counts, reserved=0)
            self._balance.has_room.set()
            self._accounts.measure(self._account, counts)

    def _enter(self, counts: dict[str, int], reserved: int) -> None:
        """The change may be negative, as when an upstream's count replaces a guess."""
        before = charged_tokens(self._entered)
        now = charged_tokens(counts)
        self._balance.unsent += now - before
        self._balance.reserved += max(0, reserved - now) - max(0, self._reserved - before)
        change = {name: amount - self._entered[name] for name, amount in counts.items()}
        if any(change.values()):
            self._accounts.new.setdefault(self._account, Counter()).update(change)
            self._entered = Counter(counts)


class Accounts:
    def __init__(self, ledger: Ledger, spool: "Spool | None", metrics: Metrics) -> None:
        self.open_bills: set[Bill] = set()
        self.new: Counts = {}  # entered since the last batch was made
        self._ledger = ledger
        self._spool = spool
        self._metrics = metrics
        self._writer = secrets.token_hex(8)
        self._serial = 0
        self._sending: list[Batch] = []  # until the ledger is known to have them
        self._ledger_turn = asyncio.Lock()
        self._flushing: asyncio.Task[None] | None = None
        self._has_warned = False
        self.budgets = Budgets(ledger, self._writer, self._ledger_turn)

    async def open_bill(
        self, tenant: str, model: ModelEntry, most_tokens: Callable[[], int]
    ) -> Bill:
        """Reserves so many of the tenant's budget, or raises RequestError. Enter it at once."""
        day = today()
        reserved = 0
        if self.budgets.limit_of(tenant):
            reserved = await offload(most_tokens)
            await self.budgets.reserve(day, tenant, reserved)
        account = Account(day, tenant, model.served_name)
        bill = Bill(self, account, model.price, self.budgets.balance(day, tenant), reserved)
        self.open_bills.add(bill)
        return bill

    def measure(self, account: Account, counts: dict[str, int]) -> None:
        for name, amount in counts.items():
            if amount:
                series = self._metrics.by_tenant[name].labels(account.tenant, account.model)
                series.inc(amount / BILLIONTHS if name in MONEY else amount)

    async def report(
        self, tenant: str | None, first_day: str, last_day: str
    ) -> AsyncIterator[list[Row]]:
        """In pages, none empty, in order. A tenant of None is any."""
        try:
            await self.flush()
            async for page in self._ledger.pages(tenant, first_day, last_day):
                if rows := to_rows(page):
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
            counts = [each for batch in self._unsent() for each in batch.counts.values()]
            if lost := sum(each["requests"] for each in counts):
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
            try:
                await self._send()
                if self.new:
                    self._serial += 1
                    self._sending = [Batch(self._writer, self._serial, self.new)]
                    self.new = {}
                    await self._send()
                await self.budgets.renew(is_last=is_last)
            except StoreError:
                self.budgets.is_cut_off = True
                raise
            self.budgets.is_cut_off = False

    async def _send(self) -> None:
        while self._sending:
            await self._ledger.add(self._sending[0])
            batch = self._sending.pop(0)
            if batch.writer == self._writer:
                self.budgets.note_sent(batch.counts)

    def _unsent(self) -> list[Batch]:
        """The new counts have the serial that they will be sent with, so they too count once."""
        new = [Batch(self._writer, self._serial + 1, self.new)] if self.new else []
        return self._sending + new
