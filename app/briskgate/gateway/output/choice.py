"""One choice of a reply: splits off its thought and calls, applies stop rules, and emits deltas."""

from briskgate.gateway.events import CallPiece, Delta, StopReason, TokenLogprobs
from briskgate.gateway.extras import Extras, join_extras
from briskgate.gateway.generation import Generation
from briskgate.gateway.output.calls import CallParser
from briskgate.gateway.output.reasoning import ThoughtParser
from briskgate.gateway.output.stopping.regex import TimeBudget
from briskgate.gateway.output.stopping.rules import RequestStopChecker
from briskgate.gateway.request import Request


class Choice:
    """It takes pieces: a worker's tokens as text, or an upstream's chunks. Each counts as a token.

    Once it or its generation has ended, it ignores what it is given.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        generation: Generation,
        regex_budget: TimeBudget,
        *,
        thought_parser: ThoughtParser | None = None,
        parser: CallParser | None = None,
        echo: str = "",
    ) -> None:
        self.pieces = 0
        self.length = 0  # the characters of those pieces
        self.has_calls = False
        self._index = index
        self._generation = generation
        self._thought_parser = thought_parser
        self._undecided = 0  # pieces that may turn out to open a thought
        self._unsent_logprobs: list[TokenLogprobs] = []  # of those pieces, or of the prompt
        self._unsent_reasoning = ""
        self._unsent_extras: list[Extras] = []
        self._parser = parser
        self._checker = RequestStopChecker(request, generation.due, regex_budget)
        self._min_tokens = request.sampling.min_tokens or 0
        self._must_call = request.output.must_call or request.output.is_call_chosen
        self._unsent_echo = echo
        self._announced_end: StopReason | None = None
        self._announced_sequence: str | None = None
        self._has_ended = False

    @property
    def has_begun(self) -> bool:
        return bool(self.pieces or self._announced_end)

    @property
    def has_ended(self) -> bool:
        return self._has_ended or self._generation.outcome is not None

    @property
    def is_whole(self) -> bool:
        """Whether it needs no more from its source."""
        return self._has_ended or self._announced_end is not None

    def add(
        self,
        text: str,
        logprobs: list[TokenLogprobs],
        calls: list[CallPiece],
        end: StopReason | None = None,
        reasoning: str = "",
        reasoning_tokens: int = 0,
    ) -> None:
        """`calls` and `reasoning` are those that the source parsed itself. `end` says why this
        piece is last. `reasoning_tokens` is for a source that also counts a thought's markers."""
        if self.has_ended:
            return
        self.pieces += 1
        self.length += len(text)
        self._generation.usage.completion_tokens += 1
        self._generation.usage.reasoning_tokens += reasoning_tokens or bool(reasoning)
        if reasoning:
            self._unsent_reasoning = reasoning
        if (thoughts := self._thought_parser) and not thoughts.is_answering:
            text = self._split_thought(thoughts, text, logprobs, is_last=end is not None)
            logprobs = []
        if not text and (self._unsent_reasoning or (thoughts and not thoughts.is_answering)):
            self._emit("", logprobs, calls, end)
            return

        if self._parser:
            text, calls = self._parser.feed(text)
            if end and not self._must_call:
                text += self._parser.finish()
        self.has_calls = self.has_calls or bool(calls)

        if text or not self.has_calls:  # stop rules never read a call
            text, stop = self._checker.feed(text, may_stop=self.pieces > self._min_tokens)
            if stop:
                self._emit(text, logprobs, [], stop)
                return
        if end or calls:  # no more text will follow, so none is held back
            text += self._checker.finish()
        self._emit(text, logprobs, calls, end)

    def add_prompt_logprobs(self, logprobs: list[TokenLogprobs]) -> None:
        """They go out with the echo."""
        self._unsent_logprobs += logprobs

    def add_extras(self, extras: Extras) -> None:
        """They go out with its next delta."""
        self._unsent_extras.append(extras)

    def announce_end(self, reason: StopReason, sequence: str | None = None) -> None:
        """Notes why it ended, for `finish` to report. Until then the generation stays open."""
        self._announced_end = reason
        self._announced_sequence = sequence

    def finish(self) -> None:
        """Ends it for the reason that was announced."""
        if not self.has_ended:
            self._emit(self._checker.finish(), [], [], self._announced_end)

    def expire(self) -> None:
        """Ends it because the deadline has come."""
        if self._announced_end:
            self.finish()
        elif not self.has_ended:
            thought, text = self._thought_parser.finish() if self._thought_parser else ("", "")
            self._unsent_reasoning = thought
            self._emit(self._checker.expire() + text, [], [], "deadline")

    def _split_thought(
        self, parser: ThoughtParser, piece: str, logprobs: list[TokenLogprobs], *, is_last: bool
    ) -> str:
        """Returns the piece's share of the answer. Only the answer's tokens keep their logprobs."""
        thought, text = parser.feed(piece)
        if is_last:
            held_thought, held_text = parser.finish()
            thought += held_thought
            text += held_text
        self._unsent_reasoning = thought
        self._unsent_logprobs += logprobs
        self._undecided += 1
        if not (parser.is_undecided or parser.is_answering):
            self._generation.usage.reasoning_tokens += self._undecided
            self._undecided = 0
            self._unsent_logprobs = []
        return text

    def _emit(
        self,
        text: str,
        logprobs: list[TokenLogprobs],
        calls: list[CallPiece],
        reason: StopReason | None,
    ) -> None:
        if reason:
            self._has_ended = True
            if self.has_calls and reason in ("end_token", "json"):
                reason = "tool_calls"
        if self._unsent_echo:
            text = self._unsent_echo + text
            self._unsent_echo = ""
        is_undecided = self._thought_parser and self._thought_parser.is_undecided
        if self._unsent_logprobs and not is_undecided:
            logprobs = self._unsent_logprobs + logprobs
            self._unsent_logprobs = []
        reasoning = self._unsent_reasoning
        self._unsent_reasoning = ""
        extras = join_extras(self._unsent_extras)
        self._unsent_extras = []
        sequence = (self._checker.sequence or self._announced_sequence) if reason else None
        delta = Delta(self._index, text, logprobs, reason, calls, reasoning, extras, sequence)
        self._generation.push(delta)
