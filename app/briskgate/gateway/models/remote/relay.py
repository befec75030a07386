"""Feeds an upstream's chunks to the pipeline."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable

import pydantic_core
from msgspec.structs import replace

from briskgate.chat.reading import MAX_CALLS, MAX_ID_CHARACTERS
from briskgate.gateway.events import LEVELS, Counted, Piece, TokenLogprobs, Usage
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.provider import Chunk, Step
from briskgate.gateway.output.choice import Choice
from briskgate.gateway.output.pipeline import Pipeline

MAX_REPLY_BYTES = 64 * 2**20  # a reply is held whole, for the cache and for history
OBJECT_BYTES = 64  # counted for each piece and logprob, beside its text
BYTES_PER_TOKEN = 4


class Relay:
    """The usage comes last in a stream, so choices end only when the stream does.

    Until then the generation's usage is a guess, which each chunk brings up to date.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.generation = pipeline.generation
        self.stated = Usage()  # the upstream's last count
        self.has_signatures = False
        self._choices = pipeline.choices
        self._orders: defaultdict[int, _PartOrder] = defaultdict(_PartOrder)
        self._repeated: Piece | None = None
        self._held_bytes = 0
        self._completion = _Tally()
        self._reasoning = _Tally()

    @property
    def is_whole(self) -> bool:
        return all(choice.is_whole for choice in self._choices)

    @property
    def has_only_one_choice(self) -> bool:
        """As from an upstream that ignores `n`."""
        first, *others = self._choices
        return first.is_whole and not any(choice.has_begun for choice in others)

    def on_chunk(self, chunk: Chunk, size: int) -> None:
        generation = self.generation
        if generation.outcome:
            return
        if not generation.usage.prompt_tokens:
            generation.emit(
                Counted(replace(generation.usage, prompt_tokens=generation.prompt_tokens))
            )
        for step in chunk.steps:
            if not 0 <= step.choice < len(self._choices):
                raise AttemptError(f"it sent choice {step.choice}, which was not asked for")
            if not (choice := self._choices[step.choice]).has_ended:
                self._advance(choice, step, size)
        if chunk.usage:
            self._note_usage(chunk.usage)

    def finish(self) -> None:
        for choice in self._choices:
            choice.finish()

    def _advance(self, choice: Choice, step: Step, chunk_bytes: int) -> None:
        order = self._orders[step.choice]
        pieces = []
        output = ""
        reasoning = ""
        size = 0
        has_native = False
        for key, piece in step.pieces:
            if native := piece.native:
                if piece == self._repeated:  # as most chunks' own fields are, at no cost in memory
                    piece = self._repeated
                else:
                    has_native = True
                    self._repeated = piece if piece.kind == "reply" else self._repeated
                    self.has_signatures |= native.issuer is not None
            pieces += order.admit(key, piece)
            output += piece.name + piece.text
            reasoning += piece.text if piece.kind == "reasoning" else ""
            size += OBJECT_BYTES
        logprobs = step.logprobs.of_tokens(choice.length) if step.logprobs else []
        self._hold(size + (chunk_bytes if has_native else len(output)) + sum(map(_size, logprobs)))
        if step.reason:
            choice.announce_end(step.reason, step.stop_sequence)
            pieces += order.release()
        if output or logprobs:
            tokens = self._completion.add(output, max(1, len(logprobs)))
            choice.add_pieces(
                pieces, logprobs, tokens, self._reasoning.add(reasoning) if reasoning else 0
            )
        elif any(
            piece.kind not in LEVELS or (piece.native and piece.native.event) for piece in pieces
        ):
            choice.add_pieces(pieces, [], 0, 0)
        else:
            choice.add_fields(pieces)

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        if self._held_bytes > MAX_REPLY_BYTES:
            raise AttemptError(f"its reply is over {MAX_REPLY_BYTES // 2**20} MB")

    def _note_usage(self, stated: Usage) -> None:
        self.stated = stated
        guess = self.generation.usage
        completion = stated.completion_tokens or guess.completion_tokens
        reasoning = min(stated.reasoning_tokens or guess.reasoning_tokens, completion)
        prompt = stated.prompt_tokens or guess.prompt_tokens
        usage = replace(
            stated, prompt_tokens=prompt, completion_tokens=completion, reasoning_tokens=reasoning
        )
        self.generation.emit(Counted(usage))
        if stated.completion_tokens:
            self._completion = _Tally()
            self._reasoning = _Tally()


class _Tally:
    """Guesses the output since an upstream last stated a count. A chunk is at least a token."""

    def __init__(self) -> None:
        self._least = 0
        self._bytes = 0
        self._tokens = 0

    def add(self, text: str, least: int = 1) -> int:
        """Returns how many more that makes."""
        before = self._tokens
        self._least += least
        self._bytes += len(text.encode())
        self._tokens = max(self._least, -(-self._bytes // BYTES_PER_TOKEN))
        return self._tokens - before


class _PartOrder:
    """Has each part of a choice whole before the next begins, as two of our APIs need.

    Some upstreams alternate between calls. So what comes while a call's arguments are unfinished
    waits for the choice's end.
    """

    def __init__(self) -> None:
        self._open: Hashable = None
        self._arguments: list[str] | None = None  # of the open part, if that is a call
        self._waiting: dict[Hashable, list[Piece]] = {}
        self._calls: dict[Hashable, str | None] = {}  # each one's id
        self._has_ended = False

    def admit(self, key: Hashable, piece: Piece) -> list[Piece]:
        """Returns the piece, if it is to go out now."""
        if piece.kind in LEVELS:
            return [piece]
        if key == self._open:
            if self._arguments is not None:
                self._arguments.append(piece.text)
            return [piece]
        if key in self._waiting:
            self._waiting[key].append(piece)
            return []
        if key in self._calls:
            if piece.text.strip():
                raise AttemptError("it went on with a tool call whose arguments were whole")
            return []
        if piece.kind == "text" and self._calls and piece.text.isspace():
            return []  # some servers put a line break between calls
        piece.is_first = True
        if piece.kind == "call":
            self._add_call(key, piece)
        if self._waiting or not (self._has_ended or self._is_open_whole()):
            self._waiting[key] = [piece]
            return []
        self._open = key
        self._arguments = [piece.text] if piece.kind == "call" else None
        return [piece]

    def release(self) -> list[Piece]:
        self._has_ended = True
        waiting = self._waiting
        self._waiting = {}
        if waiting:
            self._open = next(reversed(waiting))
        return [piece for pieces in waiting.values() for piece in pieces]

    def _add_call(self, key: Hashable, piece: Piece) -> None:
        if not piece.name or len(self._calls) == MAX_CALLS:
            raise AttemptError("it sent a tool call without a name, or too many")
        if piece.id in self._calls.values() or len(piece.id or "") > MAX_ID_CHARACTERS:
            piece.id = None
        self._calls[key] = piece.id

    def _is_open_whole(self) -> bool:
        if self._arguments is None:
            return True
        with contextlib.suppress(ValueError):
            pydantic_core.from_json("".join(self._arguments))
            return True
        return False


def _size(entry: TokenLogprobs) -> int:
    return sum(OBJECT_BYTES + len(each.piece) for each in (entry.chosen, *entry.top))
