"""What a reply is made of. These are also the stored form of a cached reply."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

from briskgate.gateway.extras import Extras, Json, join_extras, joined

Whole = Literal["end_token", "json", "tool_calls"]
LongEnough = Literal["stop_sequence", "sentences", "regex", "repetition"]
CutShort = Literal["max_tokens", "context_length", "deadline", "content_filter", "interrupted"]
StopReason = Literal[Whole, LongEnough, CutShort]
_CUT_SHORT = get_args(CutShort)


class Candidate(msgspec.Struct, frozen=True, array_like=True, gc=False):
    piece: bytes  # a token can be part of a character
    logprob: float | None  # None for a prompt's first token


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    chosen: Candidate
    top: list[Candidate]
    offset: int  # characters of the choice's text before this token


class CallPiece(msgspec.Struct, frozen=True, array_like=True):
    """More of one tool call. Its first piece has its name."""

    index: int
    name: str | None
    arguments: str
    id: str | None = None  # an upstream's own, in the first piece
    extra: Json | None = None  # such as a signature, which the upstream will want back

    @staticmethod
    def joined(pieces: Iterable["CallPiece"]) -> list["CallPiece"]:
        """One per call."""
        groups: dict[int, list[CallPiece]] = {}
        for piece in pieces:
            groups.setdefault(piece.index, []).append(piece)
        return [
            CallPiece(
                index,
                group[0].name,
                "".join(each.arguments for each in group),
                group[0].id,
                joined([each.extra for each in group if each.extra]) or None,
            )
            for index, group in groups.items()
        ]


class Delta(msgspec.Struct, frozen=True, array_like=True):
    """More of one choice. Its last delta has a stop reason."""

    index: int
    text: str
    logprobs: list[TokenLogprobs] = []
    stop_reason: StopReason | None = None
    calls: list[CallPiece] = []  # they follow all of the text
    reasoning: str = ""
    extras: Extras | None = None
    stop_sequence: str | None = None  # the one that ended it, if that is known

    @property
    def is_cut_short(self) -> bool:
        return self.stop_reason in _CUT_SHORT


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion's
    extra: Json = {}  # an upstream's other counts
    drafted_tokens: int = 0  # of the completion's, those that took no step of their own


class Completion(msgspec.Struct, frozen=True):
    choices: list[Delta]
    usage: Usage
    dropped_turns: int


def merge(deltas: list[Delta]) -> list[Delta]:
    """One delta per choice, in order of index."""
    if len(deltas) == 1 and not deltas[0].calls:
        return deltas[:]
    by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        Delta(
            index,
            "".join(part.text for part in parts),
            [entry for part in parts for entry in part.logprobs],
            parts[-1].stop_reason,
            CallPiece.joined(piece for part in parts for piece in part.calls),
            "".join(part.reasoning for part in parts),
            join_extras([part.extras for part in parts if part.extras]),
            parts[-1].stop_sequence,
        )
        for index, parts in sorted(by_index.items())
    ]
