"""One choice of a reply: splits off its thought and calls, applies stop rules, and emits deltas."""

from typing import cast

from briskgate.gateway.events import LEVELS, Delta, PartKind, Piece, StopReason, TokenLogprobs
from briskgate.gateway.generation import Generation
from briskgate.gateway.output.calls import CallParser, CallPiece
from briskgate.gateway.output.reasoning import ThoughtParser
from briskgate.gateway.output.stopping.regex import TimeBudget
from briskgate.gateway.output.stopping.rules import RequestStopChecker
from briskgate.gateway.request import Request


class Choice:
    """It takes a worker's tokens as text, or an upstream's chunks as pieces.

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
        self.steps = 0  # the tokens or chunks that it has taken
        self.length = 0  # the characters of their text
        self.has_calls = False
        self._index = index
        self._generation = generation
        self._thought_parser = thought_parser
        self._undecided = 0  # tokens that may turn out to open a thought
        self._unsent_logprobs: list[TokenLogprobs] = []  # of those tokens, or of the prompt
        self._unsent: list[Piece] = []
        self._open: PartKind | None = None  # the kind of the part that more text would go on
        self._tokens = 0  # these two are counted with the next delta
        self._reasoning_tokens = 0
        self._parser = parser
        self._checker = RequestStopChecker(request, generation.due, regex_budget)
        self._min_tokens = request.sampling.min_tokens or 0
        self._must_call = request.output.must_call or request.output.is_call_chosen
        self._write("text", echo)
        self._announced_end: StopReason | None = None
        self._announced_sequence: str | None = None
        self._has_ended = False

    @property
    def has_begun(self) -> bool:
        return bool(self.steps or self._announced_end)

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
        self.steps += 1
        self.length += len(text)
        self._tokens = 1
        self._reasoning_tokens = reasoning_tokens or bool(reasoning)
        if (thoughts := self._thought_parser) and not thoughts.is_answering:
            reasoning, text = self._split_thought(thoughts, text, logprobs, is_last=end is not None)
            logprobs = []
        self._write("reasoning", reasoning)
        if text or not (reasoning or (thoughts and not thoughts.is_answering)):
            if self._parser:
                text, calls = self._parser.feed(text)
                if end and not self._must_call:
                    text += self._parser.finish()
            # Stop rules never read a call.
            if (text or not (calls or self.has_calls)) and (stop := self._check(text)):
                self._emit(logprobs, stop)
                return
            if end or calls:  # no more text will follow, so none is held back
                self._write("text", self._checker.finish())
        for call in calls:
            self._append(Piece("call", call.arguments, bool(call.name), call.name or ""))
        self._emit(logprobs, end)

    def add_pieces(
        self, pieces: list[Piece], logprobs: list[TokenLogprobs], tokens: int, reasoning_tokens: int
    ) -> None:
        """For a source that has parsed its own output, and marked the first piece of each part."""
        self.steps += 1
        self._tokens = tokens
        self._reasoning_tokens = reasoning_tokens
        for piece in pieces:
            if piece.is_first:
                self._write("text", self._checker.finish() if self.length else "")
                self._open = None
            if piece.kind != "text":
                self._append(piece)
                continue
            if piece.native:
                self._append(Piece("text", "", self._open != "text", native=piece.native))
            self.length += len(piece.text)
            if piece.text and (stop := self._check(piece.text)):
                self._emit(logprobs, stop)
                return
        self._emit(logprobs, None)

    def add_prompt_logprobs(self, logprobs: list[TokenLogprobs]) -> None:
        """They go out with the echo."""
        self._unsent_logprobs += logprobs

    def add_fields(self, pieces: list[Piece]) -> None:
        """Native ones that are no output. They go out with its next delta."""
        self._unsent += pieces

    def announce_end(self, reason: StopReason, sequence: str | None = None) -> None:
        """Notes why it ended, for `finish` to report. Until then the generation stays open."""
        self._announced_end = reason
        self._announced_sequence = sequence

    def finish(self) -> None:
        """Ends it for the reason that was announced."""
        if not self.has_ended:
            self._write("text", self._checker.finish())
            self._emit([], self._announced_end)

    def expire(self) -> None:
        """Ends it because the deadline has come."""
        if self._announced_end:
            self.finish()
        elif not self.has_ended:
            thought, text = self._thought_parser.finish() if self._thought_parser else ("", "")
            self._write("reasoning", thought)
            self._write("text", self._checker.expire() + text)
            self._emit([], "deadline")

    def _split_thought(
        self, parser: ThoughtParser, piece: str, logprobs: list[TokenLogprobs], *, is_last: bool
    ) -> tuple[str, str]:
        """Into reasoning and answer. Only the answer's tokens keep their logprobs."""
        thought, text = parser.feed(piece)
        if is_last:
            held_thought, held_text = parser.finish()
            thought += held_thought
            text += held_text
        self._unsent_logprobs += logprobs
        self._undecided += 1
        if not (parser.is_undecided or parser.is_answering):
            self._reasoning_tokens += self._undecided
            self._undecided = 0
            self._unsent_logprobs = []
        return thought, text

    def _check(self, text: str) -> StopReason | None:
        """Writes as much of the text as the stop rules let through."""
        text, stop = self._checker.feed(text, may_stop=self.steps > self._min_tokens)
        self._write("text", text)
        return stop

    def _write(self, kind: PartKind, text: str) -> None:
        if text:
            self._unsent.append(Piece(kind, text, self._open != kind))
            self._open = kind

    def _append(self, piece: Piece) -> None:
        self._unsent.append(piece)
        if piece.kind not in LEVELS:
            self._open = cast(PartKind, piece.kind)
            self.has_calls |= piece.kind == "call"

    def _emit(self, logprobs: list[TokenLogprobs], reason: StopReason | None) -> None:
        if reason:
            self._has_ended = True
            if self.has_calls and reason in ("end_token", "json"):
                reason = "tool_calls"
        is_undecided = self._thought_parser and self._thought_parser.is_undecided
        if self._unsent_logprobs and not is_undecided:
            logprobs = self._unsent_logprobs + logprobs
            self._unsent_logprobs = []
        sequence = (self._checker.sequence or self._announced_sequence) if reason else None
        delta = Delta(self._index, self._unsent, logprobs, reason, sequence)
        counts = self._tokens, self._reasoning_tokens
        self._unsent = []
        self._tokens = self._reasoning_tokens = 0
        self._generation.push(delta, *counts)
