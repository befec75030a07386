"""What the rest of Briskgate may expect of the ledger of usage, whichever store it is in."""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Literal, NamedTuple, Protocol

FIRST_DAY = "0001-01-01"
LAST_DAY = "9999-12-31"
MAX_NAMES = 1000  # of keys, and of users, that have shares in one day of a tenant's
HOLD_SECONDS = 5  # unless it is renewed, so that a replica that dies gives its share back
SPARE_PARTS = 16  # a writer may hold one of so many parts of what is free, beyond its needs
Split = Literal["key", "user"]


class Account(NamedTuple):
    """A tenant's total, or the share of it that one key or user has."""

    day: str  # in UTC, as YYYY-MM-DD
    tenant: str
    model: str
    by: str = ""  # a Split, for a share
    who: str = ""

    @property
    def is_total(self) -> bool:
        return not self.by

    @property
    def total(self) -> "Account":
        return Account(self.day, self.tenant, self.model)


Counts = dict[Account, Counter[str]]


class Batch(NamedTuple):
    writer: str
    serial: int  # each of a writer's batches has a higher one
    counts: Counts


class Period(NamedTuple):
    """What uses up a budget: the counts of these names, on these days."""

    name: str  # under which replicas hold parts of it
    days: tuple[str, ...]
    counts: tuple[str, ...]


class Claim(NamedTuple):
    """On one tenant's budget for a period."""

    budget: int  # 0 asks for no more than is used
    used: int  # by the writer, beyond what it has added to the ledger
    needed: int  # with one more request, if there is one


class Hold(NamedTuple):
    spent: int
    held: int


class Ledger(Protocol):
    """Whole numbers by account and name, which all replicas add to. They are kept for ever."""

    async def add(self, batch: Batch) -> None:
        """All or none, but for shares past MAX_NAMES. A batch whose call failed may be added again,
        and is then counted once."""

    async def replace(self, counts: Counts) -> None: ...

    async def hold(
        self, writer: str, period: Period, claims: Mapping[str, Claim]
    ) -> dict[str, Hold]:
        """Replaces the writer's hold on each tenant's budget, as `grant` says."""

    def pages(self, tenant: str | None, first_day: str, last_day: str) -> AsyncIterator[Counts]:
        """Of totals: some milliseconds' worth at a time, in order. A tenant of None is any."""

    async def shares(self, day: str, tenant: str, by: Split) -> Counts: ...

    async def forget_user(self, tenant: str, user: str) -> None:
        """Removes their shares of every day, and leaves the totals."""

    async def read(self) -> Counts:
        pages = self.pages(None, FIRST_DAY, LAST_DAY)
        return {account: each async for page in pages for account, each in page.items()}


def grant(claim: Claim, taken: int) -> int:
    """What a writer may hold. `taken` is spent, or is held by other writers."""
    room = claim.budget - taken
    if room <= claim.used:
        return claim.used
    return claim.needed + max(0, room - claim.needed) // SPARE_PARTS
