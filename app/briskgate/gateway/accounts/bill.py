"""What one request has reserved, and what it owes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from briskgate.gateway.accounts.budgets import Budget
from briskgate.gateway.accounts.counts import count_request, most_cost
from briskgate.gateway.events import Usage
from briskgate.gateway.generation import Owed
from briskgate.gateway.offload import offload
from briskgate.settings.schema import Price
from briskgate.store.ledger import Account


class Payer(NamedTuple):
    tenant: str
    key: str = ""  # its label, or the start of its digest
    user: str = ""
    mark: int = 0  # of the last erasure before the request


class Book(Protocol):
    open_bills: set["Bill"]

    @property
    def budgets(self) -> Sequence[Budget]: ...

    def enter(self, account: Account, payer: Payer, change: dict[str, int]) -> None: ...

    def measure(self, account: Account, counts: dict[str, int]) -> None: ...


class Bill:
    """While it is open, each flush enters what it owes so far, so that a crash loses little of a
    long reply."""

    def __init__(
        self, book: Book, account: Account, payer: Payer, price: Price, most: Callable[[], Usage]
    ) -> None:
        """`most` gives the most that the request could use."""
        self.read: Callable[[], Owed] | None = None  # set once its work has begun
        self._book = book
        self._account = account
        self._payer = payer
        self._price = price
        self._most = most
        self._reserved: dict[Budget, int] = {}
        self._entered: dict[str, int] = {}

    def __enter__(self) -> "Bill":
        self._book.open_bills.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        """Unless it has been settled, its request was refused or got no token, and owes nothing."""
        self.settle(None)

    async def reserve(self, unit: str) -> None:
        """In each of the tenant's budgets of this unit, or raises RequestError. A model that costs
        nothing needs no money."""
        day = self._account.day
        tenant = self._account.tenant
        in_force = [each for each in self._book.budgets if each.limits]
        budgets = [each for each in in_force if each.terms.unit == unit and each.limit_of(tenant)]
        if not budgets:
            return
        most = await offload(self._most)
        tokens = most.prompt_tokens + most.completion_tokens
        amount = tokens if unit == "tokens" else most_cost(self._price, most)
        for budget in budgets:
            if amount and budget not in self._reserved:
                await budget.reserve(day, tenant, amount)
                self._reserved[budget] = amount

    def pass_on(self) -> "Bill":
        """An open bill that takes over what this one has reserved, and owes nothing."""
        heir = Bill(self._book, self._account, self._payer, self._price, self._most)
        for budget, amount in self._reserved.items():
            heir._reserved[budget] = max(0, amount - budget.terms.amount_of(self._entered))
        self._reserved = {}
        return heir.__enter__()

    def accrue(self) -> None:
        if self.read:
            self._enter(count_request(self._price, *self.read()), is_last=False)

    def settle(self, owed: Owed | None) -> None:
        """A second call is ignored."""
        if self in self._book.open_bills:
            self._book.open_bills.remove(self)
            self.read = None
            counts = count_request(self._price, *owed) if owed else dict.fromkeys(self._entered, 0)
            self._enter(counts, is_last=True)
            self._book.measure(self._account, counts)

    def _enter(self, counts: dict[str, int], *, is_last: bool) -> None:
        """The change may be negative, as when an upstream's count replaces a guess."""
        entered = self._entered
        for budget in self._book.budgets:
            before = budget.terms.amount_of(entered) if entered else 0
            now = budget.terms.amount_of(counts)
            if not (now or before or self._reserved):
                continue
            balance = budget.balance(self._account.day, self._account.tenant)
            balance.unsent += now - before
            if reserved := self._reserved.get(budget):
                still_reserved = 0 if is_last else max(0, reserved - now)
                balance.reserved += still_reserved - max(0, reserved - before)
                if is_last:
                    balance.has_room.set()
        change = {name: amount - entered.get(name, 0) for name, amount in counts.items()}
        if change := {name: amount for name, amount in change.items() if amount}:
            self._book.enter(self._account, self._payer, change)
            self._entered = counts
