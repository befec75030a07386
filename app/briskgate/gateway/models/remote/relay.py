"""Feeds an upstream's chunks to the pipeline."""

from briskgate.gateway.events import CallPiece, TokenLogprobs
from briskgate.gateway.models.remote import chunks
from briskgate.gateway.models.remote.attempt import upstream_failure
from briskgate.gateway.output.choice import Choice
from briskgate.gateway.output.pipeline import Pipeline

MAX_CALLS = 128
MAX_REPLY_BYTES = 64 * 2**20  # a reply is held whole, for the cache and for history
OBJECT_BYTES = 64  # counted for each chunk, piece of a call and logprob, beside its text


class Relay:
    """The usage comes last in a stream, so choices end only when the stream does.

    If a stop rule closes the stream before that, the usage is a guess: a token for each chunk.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._generation = pipeline.generation
        self._choices = pipeline.choices
        self._call_numbers = [_CallNumbers() for _ in pipeline.choices]
        self._held_bytes = 0

    @property
    def is_whole(self) -> bool:
        return all(choice.is_whole for choice in self._choices)

    def on_event(self, data: bytes) -> None:
        if self._generation.outcome:
            return
        chunk = chunks.read_chunk(data)
        for piece in chunk.choices or ():
            if not 0 <= piece.index < len(self._choices):
                raise upstream_failure(f"it sent choice {piece.index}, which was not asked for")
            if not (choice := self._choices[piece.index]).has_ended:
                self._advance(choice, piece)
        if chunk.usage and not self._generation.outcome:
            self._note_usage(chunk.usage)

    def finish(self) -> None:
        for choice in self._choices:
            choice.finish()

    def _advance(self, choice: Choice, piece: chunks.Choice) -> None:
        calls = list(map(self._call_numbers[piece.index].read, piece.calls))
        text = piece.content
        logprobs = piece.token_logprobs(choice.length)
        if choice.has_calls and not choice.length and not calls:
            text = ""  # a reply's text comes before its calls; this is some server's line break
        if reason := piece.reason:
            choice.announce_end(reason)
        reasoning = piece.reasoning
        if choice.length or choice.has_calls:
            reasoning = ""  # likewise, a thought comes before both
        if text or calls or logprobs or reasoning:
            self._count_held(reasoning + text, logprobs, calls)
            usage = self._generation.usage
            usage.prompt_tokens = usage.prompt_tokens or self._generation.prompt_tokens
            choice.add(text, logprobs, calls, reasoning=reasoning)

    def _count_held(self, text: str, logprobs: list[TokenLogprobs], calls: list[CallPiece]) -> None:
        size = OBJECT_BYTES + len(text)
        for call in calls:
            size += OBJECT_BYTES + len(call.name or "") + len(call.arguments)
        for entry in logprobs:
            size += sum(OBJECT_BYTES + len(each.piece) for each in (entry.chosen, *entry.top))
        self._held_bytes += size
        if self._held_bytes > MAX_REPLY_BYTES:
            raise upstream_failure(f"its reply is over {MAX_REPLY_BYTES // 2**20} MB")

    def _note_usage(self, counts: chunks.Counts) -> None:
        usage = self._generation.usage
        usage.prompt_tokens = counts.prompt_tokens or usage.prompt_tokens
        usage.completion_tokens = counts.completion_tokens or usage.completion_tokens
        details = counts.prompt_tokens_details
        usage.cached_tokens = (details.cached_tokens if details else 0) or 0
        if (details := counts.completion_tokens_details) and details.reasoning_tokens is not None:
            usage.reasoning_tokens = details.reasoning_tokens


class _CallNumbers:
    """Numbers one choice's tool calls from 0, however the upstream numbers them."""

    def __init__(self) -> None:
        self._ids: list[str | None] = []
        self._numbers: dict[int | None, int] = {}  # by the upstream's index

    def read(self, call: chunks.Call) -> CallPiece:
        """Some servers give every call the same index, so a new id starts a call too."""
        function = call.function or chunks.Function()
        has_new_id = call.id and function.name and call.id not in self._ids
        if is_new := call.index not in self._numbers or has_new_id:
            if not function.name or len(self._ids) == MAX_CALLS:
                raise upstream_failure("it sent a tool call without a name, or too many")
            self._numbers[call.index] = len(self._ids)
            self._ids.append(call.id)
        name = function.name if is_new else None
        return CallPiece(self._numbers[call.index], name, function.arguments or "")
