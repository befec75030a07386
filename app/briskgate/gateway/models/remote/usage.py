"""Counts a relayed reply's tokens: as its upstream states them, and until then by their length."""

from briskgate.gateway.events import Usage
from briskgate.gateway.extras import Json

MAX_COUNT = 2**40
BYTES_PER_TOKEN = 4


class Tally:
    """The output since an upstream last stated a count. A chunk holds at least one token."""

    def __init__(self, stated: int = 0) -> None:
        self._stated = stated
        self._tokens = 0
        self._bytes = 0

    def add(self, text: str, tokens: int = 1) -> int:
        """Returns the whole count."""
        self._tokens += tokens
        self._bytes += len(text.encode())
        return self._stated + max(self._tokens, -(-self._bytes // BYTES_PER_TOKEN))


def read_usage(given: Json) -> Usage:
    """In OpenAI's terms, where the prompt includes cached tokens and the completion reasoning.

    Gemini and xAI count reasoning apart, which shows in a larger total or a larger detail.
    A count that is not stated is 0.
    """
    of_prompt = given.get("prompt_tokens_details")
    of_completion = given.get("completion_tokens_details")
    total = _count(given, "total_tokens")
    completion = _count(given, "completion_tokens")
    prompt = _count(given, "prompt_tokens") or (max(0, total - completion) if completion else 0)
    cached = _count(of_prompt, "cached_tokens") or _count(given, "prompt_cache_hit_tokens")
    reasoning = _count(of_completion, "reasoning_tokens") or _count(given, "reasoning_tokens")
    if prompt and cached > prompt:
        prompt += cached
    apart = max(0, total - prompt - completion) if prompt else 0
    if reasoning > completion + apart:
        apart = reasoning
    if completion:
        reasoning = reasoning or apart

    own = ("prompt_tokens", "completion_tokens", "total_tokens")
    extra = {name: _others(value) for name, value in given.items() if value and name not in own}
    return Usage(prompt, cached, completion + apart, reasoning_tokens=reasoning, extra=extra)


def _count(fields: object, name: str) -> int:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if type(value) is int and 0 <= value <= MAX_COUNT else 0


def _others(details: object) -> object:
    """Less nulls, and less the count of reasoning, which would be laid over ours."""
    if not isinstance(details, dict):
        return details
    return {k: v for k, v in details.items() if v is not None and k != "reasoning_tokens"}
