"""The rows of a report on usage."""

from collections import Counter
from collections.abc import AsyncIterator
from itertools import groupby

from briskgate.gateway.accounts.counts import COUNTS, DETAILS, MONEY
from briskgate.settings.types import BILLIONTHS
from briskgate.store.ledger import Account, Counts, Ledger, Split

Row = dict[str, str | int | float | None]


async def read_rows(
    ledger: Ledger, tenant: str | None, first_day: str, last_day: str, by: Split | None
) -> AsyncIterator[list[Row]]:
    """In pages, none empty, in order of day, tenant and model. A tenant of None is any."""
    async for page in ledger.pages(tenant, first_day, last_day):
        if not by:
            if rows := _to_rows(page):
                yield rows
            continue
        for (day, owner), accounts in groupby(sorted(page), lambda account: account[:2]):
            totals = {account: page[account] for account in accounts}
            if rows := _to_rows(_split(totals, await ledger.shares(day, owner, by), by)):
                yield rows


def _split(totals: Counts, shares: Counts, by: Split) -> Counts:
    """What no share accounts for is nobody's: it had no name, or one too many, or it was erased."""
    rest = {account._replace(by=by): Counter(counts) for account, counts in totals.items()}
    named = {account: each for account, each in shares.items() if account.total in totals}
    for account, counts in named.items():
        rest[account._replace(who="")] -= counts
    return rest | named


def _to_rows(counts: Counts) -> list[Row]:
    """An account whose only request was refunded has none."""
    return [_to_row(each, counts[each]) for each in sorted(counts) if any(counts[each].values())]


def _to_row(account: Account, counts: Counter[str]) -> Row:
    row: Row = {"day": account.day, "tenant": account.tenant, "model": account.model}
    if account.by:
        row[account.by] = account.who or None
    row |= {name: counts[name] for name in COUNTS}
    row |= {name: counts[name] / BILLIONTHS for name in MONEY}
    return row | {name: counts[name] for name in DETAILS}
