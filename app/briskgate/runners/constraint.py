"""Holds a sequence to a grammar, with llguidance."""

import copy
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tokenizers
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from briskgate.errors import first_line
from briskgate.protocol import Generate

log = logging.getLogger(__name__)

KEPT_GRAMMARS = 128  # for each scope
NO_TOKEN = "<|briskgate-no-token|>"
# Masks are made between steps, so a grammar that needs more than this is slowing everyone.
FIRST_SECONDS = 0.25
SECONDS_PER_TOKEN = 0.003


class GrammarError(Exception):
    pass


class GrammarFaultError(GrammarError):
    """llguidance failed in a way that says nothing about the grammar."""


@contextmanager
def _contained() -> Iterator[None]:
    """Keeps what llguidance raises to one request. A panic in its Rust is not an Exception."""
    try:
        yield
    except (GrammarError, SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        log.exception("llguidance failed")
        raise GrammarFaultError("Its grammar failed. The server's log has the cause.") from error


class Grammars:
    """Made at load, since reading the vocabulary holds the GIL for a good part of a second."""

    def __init__(self, tokenizer_folder: Path) -> None:
        # By scope, and then by their Lark text.
        self.compiled = defaultdict[str, LRUCache[str, LLMatcher]](lambda: LRUCache(KEPT_GRAMMARS))
        self._tokenizer: LLTokenizer | None = None
        try:
            self._tokenizer = _read_tokenizer(tokenizer_folder)
        except Exception as error:  # all but structured output still works
            self._problem = f"llguidance cannot read this model's tokenizer: {first_line(error)}"

    @_contained()
    def compile(self, lark: str) -> LLMatcher:
        """For any thread. It releases the GIL."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, lark, log_level=0, limits=limits)
        _check(matcher)
        return matcher

    @property
    def tokenizer(self) -> LLTokenizer:
        if not self._tokenizer:
            raise GrammarError(self._problem)
        return self._tokenizer


class Constraint:
    """With a trigger, the text is free until that appears, and the grammar begins after it."""

    @_contained()
    def __init__(self, request: Generate, compiled: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher = compiled.deep_copy()
        self._tokenizer = tokenizer
        self._end_tokens = request.end_tokens
        self._triggers = list(map(str.encode, request.grammar.triggers if request.grammar else ()))
        self._is_anchored = bool(request.grammar and request.grammar.is_anchored)
        self._recent: bytes | None = b""  # None once an anchored trigger can no longer come
        self._seconds_left = FIRST_SECONDS
        self.is_active = not self._triggers
        self.is_closed = self.is_active and self._matcher.is_stopped()

    @_contained()
    def copy(self) -> "Constraint":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @_contained()
    def allowed(self, vocab_size: int) -> np.ndarray:
        """Which tokens may come next, as bool [vocabulary]."""
        started = time.thread_time()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        self._seconds_left += SECONDS_PER_TOKEN - (time.thread_time() - started)
        if self._seconds_left < 0:
            raise GrammarError("it is too slow to follow")
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
        allowed[self._tokenizer.eos_token :] = False
        allowed[self._end_tokens] = self._matcher.is_accepting()
        if not allowed.any():
            raise GrammarError("no token of this model can continue it")
        return allowed

    @_contained()
    def take(self, token: int) -> bool:
        """False for a token that would finish the trigger and go on as the grammar cannot."""
        if token in self._end_tokens:
            return True
        if self.is_active:
            self._matcher.consume_token(token)
            _check(self._matcher)
            self.is_closed = self._matcher.is_stopped()
            return True
        if self._recent is None:
            return True
        text = self._recent + self._tokenizer.decode_bytes([token])
        trigger = next((each for each in self._triggers if each in text), self._triggers[0])
        before, found, after = text.partition(trigger)
        if found and not (self._is_anchored and before.strip()):
            beyond = self._tokenizer.tokenize_bytes(after) if after else []
            if beyond and self._matcher.validate_tokens(beyond) < len(beyond):
                return False
            self._matcher.consume_tokens(beyond)
            self.is_active = True
            self.is_closed = self._matcher.is_stopped()
        elif self._is_anchored:
            self._recent = text.lstrip() if trigger.startswith(text.lstrip()) else None
        else:
            self._recent = text[-max(map(len, self._triggers)) :]
        return True


def _read_tokenizer(folder: Path) -> LLTokenizer:
    """llguidance wants an end token now. It gets a made-up last one, as requests bring theirs."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([NO_TOKEN])
    return LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id(NO_TOKEN))


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:400]
        raise GrammarError("no value can satisfy it" if "NoExtension" in cause else cause)
