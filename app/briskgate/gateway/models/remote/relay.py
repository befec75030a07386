"""Feeds an upstream's chunks to the pipeline."""

from msgspec.structs import replace

from briskgate.gateway.events import CallPiece, TokenLogprobs, Usage
from briskgate.gateway.extras import Extras, Json
from briskgate.gateway.models.remote.chunks import Call, Chunk, Piece
from briskgate.gateway.models.remote.refusals import RefusalError
from briskgate.gateway.models.remote.usage import Tally, read_usage
from briskgate.gateway.output.choice import Choice
from briskgate.gateway.output.pipeline import Pipeline

MAX_CALLS = 128
MAX_ID_CHARACTERS = 8192  # some hold a signature
MAX_REPLY_BYTES = 64 * 2**20  # a reply is held whole, for the cache and for history
OBJECT_BYTES = 64  # counted for each chunk, piece of a call and logprob, beside its text


class Relay:
    """The usage comes last in a stream, so choices end only when the stream does.

    Until then the generation's usage is a guess, which each chunk brings up to date.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.generation = pipeline.generation
        self._choices = pipeline.choices
        self._call_numbers: dict[int, _CallNumbers] = {}
        self._last_extras: Extras | None = None
        self._held_bytes = 0
        self.stated = Usage()  # the upstream's last count
        self._completion = Tally()
        self._reasoning = Tally()

    @property
    def is_whole(self) -> bool:
        return all(choice.is_whole for choice in self._choices)

    @property
    def has_only_one_choice(self) -> bool:
        """As from an upstream that ignores `n`."""
        first, *others = self._choices
        return first.is_whole and not any(choice.has_begun for choice in others)

    def on_chunk(self, chunk: Chunk) -> None:
        if self.generation.outcome:
            return
        usage = self.generation.usage
        usage.prompt_tokens = usage.prompt_tokens or self.generation.prompt_tokens
        for piece in chunk.pieces:
            if not 0 <= piece.choice < len(self._choices):
                raise RefusalError(f"it sent choice {piece.choice}, which was not asked for")
            if not (choice := self._choices[piece.choice]).has_ended:
                if piece.extras:
                    self._add_extras(choice, piece.extras, chunk.size)
                self._advance(choice, piece)
        if chunk.extra and not chunk.pieces:
            self._add_extras(self._choices[0], Extras(chunk.extra), chunk.size)
        if chunk.usage and not self.generation.outcome:
            self._note_usage(chunk.usage)

    def finish(self) -> None:
        for choice in self._choices:
            choice.finish()

    def _add_extras(self, choice: Choice, extras: Extras, size: int) -> None:
        """Most repeat those of the chunk before, and then take no more memory."""
        last = self._last_extras
        if last and extras == last:
            extras = last
        elif last and extras.chunk == last.chunk:
            extras = replace(extras, chunk=last.chunk)
        self._hold(OBJECT_BYTES if extras is last else size)
        self._last_extras = extras
        choice.add_extras(extras)

    def _advance(self, choice: Choice, piece: Piece) -> None:
        if piece.reason:
            choice.announce_end(piece.reason, piece.stop_sequence)
        if not piece.has_output:
            return
        text = piece.text
        if choice.has_calls and not choice.length and text.isspace():
            text = ""  # some servers put a line break between calls
        calls = []
        size = OBJECT_BYTES + len(text) + len(piece.reasoning)
        if piece.calls:
            numbers = self._call_numbers.setdefault(piece.choice, _CallNumbers())
            calls = list(map(numbers.read, piece.calls))
            size += sum(OBJECT_BYTES + len(f"{each.arguments}{each.extra}") for each in calls)
        logprobs = piece.logprobs.of_tokens(choice.length) if piece.logprobs else []
        self._hold(size + sum(map(_size, logprobs)))
        self._count(piece, max(1, len(logprobs)))
        choice.add(text, logprobs, calls, reasoning=piece.reasoning)

    def _count(self, piece: Piece, tokens: int) -> None:
        """Before its choice takes the piece, since that may end the reply and settle its charge.

        The choice adds one token by itself.
        """
        usage = self.generation.usage
        refusal = piece.extras.message.get("refusal") if piece.extras else None
        calls = "".join([f"{each.name or ''}{each.arguments}" for each in piece.calls])
        output = f"{piece.text}{piece.reasoning}{calls}{refusal or ''}"
        usage.completion_tokens = self._completion.add(output, tokens) - 1
        if piece.reasoning:
            usage.reasoning_tokens = self._reasoning.add(piece.reasoning) - 1

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        if self._held_bytes > MAX_REPLY_BYTES:
            raise RefusalError(f"its reply is over {MAX_REPLY_BYTES // 2**20} MB")

    def _note_usage(self, given: Json) -> None:
        usage = self.generation.usage
        stated = read_usage(given)
        self.stated = stated
        usage.prompt_tokens = stated.prompt_tokens or usage.prompt_tokens
        usage.cached_tokens = stated.cached_tokens
        usage.extra = stated.extra
        if stated.completion_tokens:
            usage.completion_tokens = stated.completion_tokens
            reasoning = stated.reasoning_tokens or usage.reasoning_tokens
            usage.reasoning_tokens = min(reasoning, usage.completion_tokens)
            self._completion = Tally(usage.completion_tokens)
            self._reasoning = Tally(usage.reasoning_tokens)


class _CallNumbers:
    """Numbers one choice's tool calls from 0, however the upstream numbers them."""

    def __init__(self) -> None:
        self._ids: list[str | None] = []
        self._numbers: dict[int | None, int] = {}  # by the upstream's index

    def read(self, call: Call) -> CallPiece:
        """Some servers give every call the same index, so a new id starts a call too."""
        has_new_id = call.id and call.id not in self._ids
        if call.number in self._numbers and not (has_new_id and call.name):
            return CallPiece(self._numbers[call.number], None, call.arguments, None, call.extra)
        if not call.name or len(self._ids) == MAX_CALLS:
            raise RefusalError("it sent a tool call without a name, or too many")
        self._numbers[call.number] = len(self._ids)
        self._ids.append(call.id)
        id_ = call.id if has_new_id and len(call.id or "") <= MAX_ID_CHARACTERS else None
        return CallPiece(len(self._ids) - 1, call.name, call.arguments, id_, call.extra)


def _size(entry: TokenLogprobs) -> int:
    return sum(OBJECT_BYTES + len(each.piece) for each in (entry.chosen, *entry.top))
