"""Turns a reply's usage into the counts of the ledger, and says the most that those could be."""

import math
import time

from briskgate.chat.messages import Media
from briskgate.gateway.events import Usage
from briskgate.gateway.request import Request
from briskgate.settings.schema import Price
from briskgate.settings.types import BILLIONTHS
from briskgate.telemetry.trace import current_trace

MOST_TOKENS = 10**8  # of one request. An upstream can claim anything
TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens")
COUNTS = ("requests", "cache_hits", *TOKENS)
MONEY = ("cost", "saved_cost")
DETAILS = ("cache_write_tokens", "reasoning_tokens")  # of the prompt's, and of the completion's
LONG_REPLY = 32_768  # tokens, for a request that sets no limit
TEMPLATE_TOKENS = 64
IMAGE_TOKENS = 8192
FILE_TOKENS = 2**18  # its size says little of that, and is not known of one that is only named
MOST_COST = 2**48  # that a request reserves. Sums of these stay exact in Lua's floats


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


def most_usage(request: Request, context: int | None) -> Usage:
    """No token is shorter than a byte, and the guess is of four bytes each. The bytes that were
    read cover what the guess leaves out, such as files and the fields that are only passed on."""
    prompts = len(request.prompts)
    chat = request.chat
    media = [part for message in (chat.messages if chat else ()) for part in message.media]
    images = [each.url for each in media if isinstance(each, Media) and each.kind == "image"]
    read = current_trace().input_bytes - sum(map(len, images))
    prompt = max(read, 4 * request.guess_prompt_tokens()) + TEMPLATE_TOKENS * prompts
    prompt += IMAGE_TOKENS * len(images) + FILE_TOKENS * (len(media) - len(images))
    reply = LONG_REPLY if request.max_tokens is None else request.max_tokens
    room = context or MOST_TOKENS
    return Usage(min(prompt, room * prompts), completion_tokens=min(reply, room) * request.choices)


def most_cost(price: Price, most: Usage) -> int:
    dearest = max(price.input, price.cached_input or 0, price.cache_write or 0)
    total = most.prompt_tokens * dearest + most.completion_tokens * price.output
    return min(math.ceil(total * BILLIONTHS / 10**6), MOST_COST)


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
