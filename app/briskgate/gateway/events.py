"""What a reply is made of. These are also the stored form of a cached reply."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

Whole = Literal["end_token", "json", "tool_calls"]
LongEnough = Literal["stop_sequence", "sentences", "regex", "repetition"]
CutShort = Literal["max_tokens", "context_length", "deadline", "content_filter"]
StopReason = Literal[Whole, LongEnough, CutShort]
_CUT_SHORT = get_args(CutShort)


class Candidate(msgspec.Struct, frozen=True, array_like=True, gc=False):
    piece: bytes  # a token can be part of a character
    logprob: float | None  # None for a prompt's first token


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    chosen: Candidate
    top: list[Candidate]
    offset: int  # characters of the choice's text before this token


class CallPiece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """More of one tool call. Its first piece has its name."""

    index: int
    name: str | None
    arguments: str

    @staticmethod
    def joined(pieces: Iterable["CallPiece"]) -> list["CallPiece"]:
        """One per call."""
        groups: dict[int, list[CallPiece]] = {}
        for piece in pieces:
            groups.setdefault(piece.index, []).append(piece)
        return [
            CallPiece(index, group[0].name, "".join(each.arguments for each in group))
            for index, group in groups.items()
        ]


class Delta(msgspec.Struct, frozen=True, array_like=True):
    """More of one choice. Its last delta has a stop reason."""

    index: int
    text: str
    logprobs: list[TokenLogprobs] = []
    stop_reason: StopReason | None = None
    calls: list[CallPiece] = []  # they follow all of the text
    reasoning: str = ""  # all of it comes before the text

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


class Completion(msgspec.Struct, frozen=True):
    choices: list[Delta]
    usage: Usage
    dropped_turns: int


def merge(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta per choice, in order of index."""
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
        )
        for index, parts in sorted(by_index.items())
    ]
