"""The kinds of budget: what each counts, over which days, and how it refuses."""

import calendar
import functools
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from briskgate.errors import OverloadedError
from briskgate.settings.types import BILLIONTHS
from briskgate.store.ledger import Period

ADJECTIVES = {"day": "daily", "month": "monthly"}


class Terms(NamedTuple):
    unit: Literal["tokens", "spend"]
    span: Literal["day", "month"]  # in UTC

    @property
    def setting(self) -> str:
        return f"{self.unit}_per_{self.span}"

    def date(self, day: str) -> str:
        """Of the day, or of its month."""
        return day if self.span == "day" else day[:7]

    def period(self, day: str) -> Period:
        return _period(self, day)

    def amount_of(self, counts: Mapping[str, int]) -> int:
        if self.unit == "spend":
            return counts.get("cost", 0)
        return counts.get("prompt_tokens", 0) + counts.get("completion_tokens", 0)

    def used_up(self, limit: int, day: str) -> OverloadedError:
        last_day = datetime.fromisoformat(self.period(day).days[-1]).replace(tzinfo=UTC)
        end = last_day + timedelta(days=1)
        seconds = end.timestamp() - time.time()
        money = f"{limit / BILLIONTHS:,.9f}".rstrip("0").rstrip(".")
        size = f"{limit:,} tokens" if self.unit == "tokens" else f"{money} to spend"
        return OverloadedError(
            f"The budget of {size} a {self.span} is used up. It starts again at {end:%Y-%m-%d} "
            f"00:00 UTC, in {seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min.",
            code=f"{ADJECTIVES[self.span]}_budget_exceeded",
            forbid_retry=True,
            retry_seconds=seconds,
        )

    def all_reserved(self) -> OverloadedError:
        return OverloadedError(
            f"What is left of the {self.span}'s budget is reserved by requests under way. Try "
            "again when they end. A request with a lower max_tokens reserves less.",
            code=f"{ADJECTIVES[self.span]}_budget_reserved",
        )


# A request reserves in this order, so no two can each hold what the other waits for.
BUDGETS = (Terms("tokens", "day"), Terms("spend", "day"), Terms("spend", "month"))


@functools.lru_cache(16)
def _period(terms: Terms, day: str) -> Period:
    if terms.unit == "tokens":
        return Period(day, (day,), ("prompt_tokens", "completion_tokens"))
    if terms.span == "day":
        return Period(f"cost/{day}", (day,), ("cost",))
    month = terms.date(day)
    _, length = calendar.monthrange(*map(int, month.split("-")))
    return Period(f"cost/{month}", tuple(f"{month}-{n + 1:02}" for n in range(length)), ("cost",))
