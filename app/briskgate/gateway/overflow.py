"""Reads a model's refusal of a request as too long for its context."""

import re
from typing import NamedTuple

CODES = ("context_length_exceeded", "exceed_context_size_error")
WORDS = re.compile(
    r"exceeds the (available )?context (size|length|window)|reduce the length of the messages",
    re.IGNORECASE,
)
NUMBER = "([0-9]{1,12})"
CONTEXT = (
    rf"maximum (?:context|prompt|model) length (?:is|of) {NUMBER}",  # vLLM, OpenAI, OpenRouter
    rf"(?:context length|allowed length|context size) \({NUMBER} tokens",  # SGLang, llama.cpp
    rf"greater than max_model_len=(?:max_total_tokens=)?{NUMBER}",  # vLLM
    rf"tokens exceed the configured limit of {NUMBER}",  # OpenAI
    rf"limit of {NUMBER} prompt tokens",  # Briskgate
    rf"tokens > {NUMBER} maximum",  # Anthropic
    rf"exceed context limit: [0-9 +]+> {NUMBER}",  # Anthropic
    rf"number of tokens allowed \({NUMBER}",  # Gemini
)
# Newer vLLM stops counting at the limit and says "at least", which is no count and matches none.
PROMPT = (
    rf"(?:request|prompt) (?:has|contains) {NUMBER}(?: input| tokens|,)",  # vLLM, Briskgate
    rf"(?:input|input length|request|token count) \({NUMBER}",  # SGLang, llama.cpp, Gemini
    rf"(?:messages resulted in|is too long:|context limit:) {NUMBER}",  # OpenAI, Anthropic
)
# vLLM, SGLang, OpenAI and OpenRouter may give a total instead, and the reply's part of it.
TOTAL = (rf"requested (?:about |a total of )?{NUMBER} tokens",)
REPLY = (rf"{NUMBER} (?:tokens )?(?:in|for) the (?:completion|output)",)


class Overflow(NamedTuple):
    """Either is None if the upstream did not say."""

    context: int | None = None
    prompt_tokens: int | None = None


def read_overflow(message: str, code: str | None, fields: dict[str, object]) -> Overflow | None:
    """None for any other error. llama.cpp gives its numbers as fields of the error."""
    context = _positive(fields.get("n_ctx")) or _find(CONTEXT, message)
    if not (context or code in CODES or WORDS.search(message)):
        return None
    prompt_tokens = _positive(fields.get("n_prompt_tokens")) or _find(PROMPT, message)
    rest = _positive(_find(TOTAL, message) - _find(REPLY, message))
    return Overflow(context or None, prompt_tokens or rest)


def _find(patterns: tuple[str, ...], message: str) -> int:
    matches = (re.search(each, message, re.IGNORECASE) for each in patterns)
    return next((int(each[1]) for each in matches if each), 0)


def _positive(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**40 else None
