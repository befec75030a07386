"""Budgets of tokens or of money. A request reserves the most that it could use, and is let in only
while the budget is not spent or reserved, so a burst passes it by at most one request.

Replicas keep out of each other's way through holds in the ledger. Each holds a little more than it
has reserved, so that most requests need no call to the store.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from briskgate.errors import UnavailableError
from briskgate.gateway.accounts.counts import today
from briskgate.gateway.accounts.terms import Terms
from briskgate.store.contracts import StoreError
from briskgate.store.ledger import Claim, Counts, Ledger, Period

WAIT_SECONDS = 10  # for the requests under way to give back what they do not use
RECHECK_SECONDS = 0.25  # since nothing says when those on other replicas end
IDLE_SECONDS = 60  # after which a replica stops holding room for a tenant's next request
SURVEY_SECONDS = 30
DAYS_AT_ONCE = 200  # of tenants' counts, that one call to the ledger adds up


@dataclass(slots=True)
class Balance:
    """What this replica knows of one tenant's use in one period."""

    spent: int = 0  # in the ledger, by all replicas
    unsent: int = 0  # charged here, and not yet in the ledger
    reserved: int = 0  # by this replica's open requests, beyond what they have been charged
    held: int = 0  # in the ledger, for the last two and some more
    wanted_at: float = -IDLE_SECONDS
    line: asyncio.Lock = field(default_factory=asyncio.Lock)  # of the requests that wait
    has_room: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def used(self) -> int:
        return self.unsent + self.reserved


class Budget:
    """Of one kind, for all tenants."""

    def __init__(
        self, terms: Terms, ledger: Ledger, writer: str, ledger_turn: asyncio.Lock
    ) -> None:
        """`ledger_turn` keeps a claim from crossing with the counts that it has as unsent."""
        self.terms = terms
        self.limits: Mapping[str, int] = {}  # by tenant, where "" is any other
        self.is_cut_off = False  # from the ledger. Then this replica counts on by itself
        self._ledger = ledger
        self._writer = writer
        self._ledger_turn = ledger_turn
        self._balances: defaultdict[str, defaultdict[str, Balance]]  # by date, and then by tenant
        self._balances = defaultdict(lambda: defaultdict(Balance))
        self._surveyed_at: float | None = None

    def limit_of(self, tenant: str) -> int:
        """0 is none."""
        return self.limits.get(tenant, self.limits.get("", 0))

    def balance(self, day: str, tenant: str) -> Balance:
        return self._balances[self.terms.date(day)][tenant]

    def shares_used(self) -> Iterator[tuple[str, float]]:
        """By tenant. A scrape calls it on another thread."""
        for tenant, balance in dict(self._balances.get(self.terms.date(today()), {})).items():
            if limit := self.limit_of(tenant):
                yield tenant, (balance.spent + balance.unsent) / limit

    def require_some_left(self, tenant: str) -> None:
        if not (limit := self.limit_of(tenant)):
            return
        balance = self.balance(day := today(), tenant)
        if balance.spent + balance.unsent >= limit:
            raise self.terms.used_up(limit, day)

    async def reserve(self, day: str, tenant: str, amount: int) -> None:
        """Raises RequestError. Requests that have to wait keep their order."""
        balance = self.balance(day, tenant)
        balance.wanted_at = time.monotonic()
        try:
            async with asyncio.timeout(WAIT_SECONDS), balance.line:
                while not await self._has_room(day, tenant, amount):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(RECHECK_SECONDS):
                            await balance.has_room.wait()
                balance.reserved += amount
        except TimeoutError:
            raise self.terms.all_reserved() from None

    def note_sent(self, counts: Counts) -> None:
        for account, each in counts.items():
            if account.is_total:
                balance = self.balance(account.day, account.tenant)
                amount = self.terms.amount_of(each)
                balance.unsent -= amount
                balance.spent += amount
                balance.held = max(0, balance.held - amount)

    async def renew(self, *, is_last: bool = False) -> None:
        """Brings the holds up to date. Call it in the ledger's turn. Raises StoreError."""
        day = today()
        period = self.terms.period(day)
        for earlier in sorted(self._balances)[:-2]:  # the last one's requests may still be open
            del self._balances[earlier]
        now = time.monotonic()
        claims = {}
        for tenant, balance in self._balances[self.terms.date(day)].items():
            is_active = not is_last and now - balance.wanted_at < IDLE_SECONDS
            limit = self.limit_of(tenant)
            if balance.held or (limit and (is_active or balance.used)):
                claims[tenant] = Claim(limit * is_active, balance.used, balance.used)
        remaining = iter(claims.items())
        while some := dict(islice(remaining, DAYS_AT_ONCE // len(period.days))):
            await self._claim(day, some)
        is_due = self._surveyed_at is None or now - self._surveyed_at > SURVEY_SECONDS
        if self.limits and is_due and not is_last:
            await self._survey(period)
            self._surveyed_at = now

    async def _has_room(self, day: str, tenant: str, amount: int) -> bool:
        balance = self.balance(day, tenant)
        balance.has_room.clear()
        self.require_some_left(tenant)
        if not (limit := self.limit_of(tenant)):  # a reload has removed it
            return True
        if balance.spent + balance.used >= limit:
            return False
        if balance.used + amount > balance.held and not self.is_cut_off:
            await asyncio.shield(asyncio.create_task(self._claim_for(day, tenant, amount)))
            self.require_some_left(tenant)
        if not self.is_cut_off:
            return balance.used + amount <= balance.held
        if self._surveyed_at is None:
            raise UnavailableError(
                "The store of usage is out of reach, so what is left of the budget is not known.",
                code="store_unavailable",
            )
        return True

    async def _claim_for(self, day: str, tenant: str, amount: int) -> None:
        async with self._ledger_turn:
            used = self.balance(day, tenant).used
            claim = Claim(self.limit_of(tenant), used, used + amount)
            try:
                if not self.is_cut_off:
                    await self._claim(day, {tenant: claim})
            except StoreError:
                self.is_cut_off = True

    async def _claim(self, day: str, claims: dict[str, Claim]) -> None:
        for tenant, claim in claims.items():  # the ledger may take back all but what is used
            self.balance(day, tenant).held = claim.used
        holds = await self._ledger.hold(self._writer, self.terms.period(day), claims)
        for tenant, hold in holds.items():
            balance = self.balance(day, tenant)
            balance.spent = hold.spent
            balance.held = hold.held

    async def _survey(self, period: Period) -> None:
        """Notes what every tenant has spent, to go on from if the ledger is lost."""
        spent: defaultdict[str, int] = defaultdict(int)
        async for page in self._ledger.pages(None, period.days[0], period.days[-1]):
            for account, counts in page.items():
                spent[account.tenant] += self.terms.amount_of(counts)
        for tenant, amount in spent.items():
            self.balance(period.days[0], tenant).spent = amount
