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
DETAILS = ("cache_write_tokens", "reasoning_tokens")  # of the prompt's, and of the completion's
Row = dict[str, str | int | float]


def count_request(price: Price, usage: Usage, saved: Usage) -> dict[str, int]:
    """`saved` is the part of `usage` that came from our own caches, and so cost nothing."""

    def cost_of(prompt: int, cached: int, written: int, completion: int) -> int:
        total = max(0, prompt - cached - written) * price.input + completion * price.output
        total += cached * (price.input if price.cached_input is None else price.cached_input)
        total += written * (price.input if price.cache_write is None else price.cache_write)
        return round(total * BILLIONTHS / 10**6)

    tokens = _tokens_of(usage)
    prompt, cached, written, completion = tokens
    saved_tokens = list(map(min, _tokens_of(saved), tokens))
    saved_prompt, _, _, saved_completion = saved_tokens
    cost = cost_of(*tokens)
    saved_cost = min(cost, cost_of(*saved_tokens))
    return {
        "requests": 1,
        "cache_hits": int(saved_prompt + saved_completion == prompt + completion > 0),
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "completion_tokens": completion,
        "saved_tokens": saved_prompt + saved_completion,
        "cost": cost - saved_cost,
        "saved_cost": saved_cost,
        "cache_write_tokens": written,
        "reasoning_tokens": min(max(0, usage.reasoning_tokens), completion),
    }


def to_rows(counts: Counts) -> list[Row]:
    """In order of day, tenant and model. An account whose only request was refunded has none."""
    return [
        account._asdict()
        | {name: counts[account][name] for name in COUNTS}
        | {name: counts[account][name] / BILLIONTHS for name in MONEY}
        | {name: counts[account][name] for name in DETAILS}
        for account in sorted(counts)
        if any(counts[account].values())
    ]


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


def _tokens_of(usage: Usage) -> list[int]:
    given = (
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.cache_write_tokens,
        usage.completion_tokens,
    )
    return [min(max(0, each), MOST_TOKENS) for each in given]
