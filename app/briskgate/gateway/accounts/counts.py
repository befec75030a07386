"""Turns a reply's usage into the counts of the ledger, and those into the rows of a report."""

import time

from briskgate.gateway.events import Usage
from briskgate.settings.schema import Price
from briskgate.store.ledger import Counts

BILLIONTHS = 10**9  # money is counted in these, so that sums are exact
MOST_TOKENS = 10**8  # of one request. An upstream can claim anything
TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")
COUNTS = ("requests", "cache_hits", *TOKENS)
MONEY = ("cost", "saved_cost")
Row = dict[str, str | int | float]


def count_request(price: Price, usage: Usage, saved: Usage) -> dict[str, int]:
    """`saved` is the part of `usage` that came from our own caches, and so cost nothing."""

    def cost_of(prompt: int, cached: int, completion: int) -> int:
        cached_price = price.input if price.cached_input is None else price.cached_input
        total = max(0, prompt - cached) * price.input + cached * cached_price
        return round((total + completion * price.output) * BILLIONTHS / 10**6)

    tokens = _tokens_of(usage)
    prompt, cached, completion = tokens
    saved_prompt, saved_cached, saved_completion = map(min, _tokens_of(saved), tokens)
    cost = cost_of(prompt, cached, completion)
    saved_cost = min(cost, cost_of(saved_prompt, saved_cached, saved_completion))
    return {
        "requests": 1,
        "cache_hits": int(saved_prompt + saved_completion == prompt + completion > 0),
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "completion_tokens": completion,
        "saved_tokens": saved_prompt + saved_completion,
        "cost": cost - saved_cost,
        "saved_cost": saved_cost,
    }


def to_rows(counts: Counts) -> list[Row]:
    """In order of day, tenant and model. An account whose only request was refunded has none."""
    return [
        account._asdict()
        | {name: counts[account][name] for name in COUNTS}
        | {name: counts[account][name] / BILLIONTHS for name in MONEY}
        for account in sorted(counts)
        if any(counts[account].values())
    ]


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


def _tokens_of(usage: Usage) -> list[int]:
    given = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    return [min(max(0, each), MOST_TOKENS) for each in given]
