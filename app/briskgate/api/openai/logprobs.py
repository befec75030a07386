"""Token logprobs in the form that chat and Responses share."""

from functools import lru_cache

import msgspec

from briskgate.api.wire import token_text
from briskgate.gateway.events import Candidate, TokenLogprobs


class _Top(msgspec.Struct, gc=False):
    """Not a dict, since a long reply has a million of these."""

    token: str
    bytes: tuple[int, ...]
    logprob: float | None


class Logprob(_Top):
    top_logprobs: list[_Top]


def spell_logprobs(entries: list[TokenLogprobs]) -> list[Logprob]:
    return [Logprob(*_spell(e.chosen), [_Top(*_spell(c)) for c in e.top]) for e in entries]


def _spell(candidate: Candidate) -> tuple[str, tuple[int, ...], float | None]:
    return *_spell_piece(candidate.piece), candidate.logprob


@lru_cache(maxsize=2**14)
def _spell_piece(piece: bytes) -> tuple[str, tuple[int, ...]]:
    return token_text(piece), tuple(piece)
