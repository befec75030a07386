"""Turns an upstream's chunks into a generation's deltas, through the stopping rules."""

from collections.abc import Iterator

from msgspec.structs import replace

from briskgate.gateway.events import CallPiece, Delta, StopReason
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Order
from briskgate.gateway.models.remote import chunks
from briskgate.gateway.models.remote.attempt import upstream_failure
from briskgate.gateway.output.stopping.deadline import too_late
from briskgate.gateway.output.stopping.regex import TimeBudget
from briskgate.gateway.output.stopping.rules import RequestCutter

MAX_CALLS = 128


class _Choice:
    def __init__(self, cutter: RequestCutter) -> None:
        self.cutter = cutter
        self.pieces = self.length = 0
        self.calls: list[str | None] = []  # the upstream's ids
        self.places: dict[int | None, int] = {}  # its indices, to ours
        self.reason: StopReason | None = None
        self.is_ended = False  # its last delta has been pushed


class Relay:
    """A choice that the upstream ends is held until the stream does, since the usage comes last.
    Until then, and if a rule closes the stream first, a chunk is counted as one token."""

    def __init__(self, order: Order, generation: Generation, prompt_tokens: int) -> None:
        request, budget = replace(order.request, stop=[]), TimeBudget()  # the upstream has `stop`
        self._choices = [
            _Choice(RequestCutter(request, order.due, budget)) for _ in range(generation.choices)
        ]
        self._generation, self._prompt_tokens = generation, prompt_tokens
        self._min_tokens = request.sampling.get("min_tokens", 0)

    @property
    def is_whole(self) -> bool:
        return all(choice.reason or choice.is_ended for choice in self._choices)

    def on_event(self, data: bytes) -> None:
        if self._generation.outcome:
            return
        chunk, usage = chunks.read_chunk(data), self._generation.usage
        for each in chunk.choices or ():
            if not 0 <= each.index < len(self._choices):
                raise upstream_failure(f"it sent choice {each.index}, which was not asked for")
            if not self._choices[each.index].is_ended:
                self._advance(self._choices[each.index], each)
        if (counts := chunk.usage) and not self._generation.outcome:
            usage.prompt_tokens = counts.prompt_tokens or usage.prompt_tokens
            usage.completion_tokens = counts.completion_tokens or usage.completion_tokens
            details = counts.prompt_tokens_details
            usage.cached_tokens = (details.cached_tokens if details else 0) or 0

    def finish(self) -> None:
        for index, choice in enumerate(self._choices):
            if not choice.is_ended and not self._generation.outcome:
                self._push(Delta(index, choice.cutter.finish(), [], choice.reason))

    def expire(self) -> None:
        if not any(choice.pieces or choice.reason for choice in self._choices):
            self._generation.fail(too_late())
        for index, choice in enumerate(self._choices):
            if not choice.is_ended and not self._generation.outcome:
                text = choice.cutter.finish() if choice.reason else choice.cutter.expire()
                self._push(Delta(index, text, [], choice.reason or "deadline"))

    def _advance(self, choice: _Choice, chunk: chunks.Choice) -> None:
        calls = list(self._call_pieces(choice, chunk.calls))
        text, logprobs, reason = chunk.content, chunk.token_logprobs(choice.length), None
        if choice.calls and not choice.length and not calls:
            text = ""  # a reply's text comes before its calls; this is some server's line break
        if chunk.reason:
            choice.reason = (
                "tool_calls" if choice.calls and chunk.reason == "end_token" else chunk.reason
            )
        if not (text or calls or logprobs):
            return
        usage = self._generation.usage
        usage.prompt_tokens = usage.prompt_tokens or self._prompt_tokens
        usage.completion_tokens += 1
        choice.pieces, choice.length = choice.pieces + 1, choice.length + len(text)
        if text:
            text, reason = choice.cutter.feed(text, may_stop=choice.pieces > self._min_tokens)
        if calls and not reason:
            text += choice.cutter.finish()
        self._push(Delta(chunk.index, text, logprobs, reason, [] if reason else calls))

    def _call_pieces(self, choice: _Choice, calls: list[chunks.Call]) -> Iterator[CallPiece]:
        """Some servers give every call the same index, so a new id starts a call too."""
        for call in calls:
            function = call.function or chunks.Function()
            has_new_id = call.id and function.name and call.id not in choice.calls
            if is_new := call.index not in choice.places or has_new_id:
                if not function.name or len(choice.calls) == MAX_CALLS:
                    raise upstream_failure("it sent a tool call without a name, or too many")
                choice.places[call.index] = len(choice.calls)
                choice.calls.append(call.id)
            name = function.name if is_new else None
            yield CallPiece(choice.places[call.index], name, function.arguments or "")

    def _push(self, delta: Delta) -> None:
        self._choices[delta.index].is_ended = bool(delta.stop_reason)
        self._generation.push(delta)
