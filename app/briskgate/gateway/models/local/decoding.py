"""Feeds one sequence's tokens to the pipeline, as text, and counts them."""

import codecs

from briskgate.engine.blocks import common_length
from briskgate.errors import RequestError, TooLateError
from briskgate.gateway.events import Candidate, Started, StopReason, TokenLogprobs, Usage
from briskgate.gateway.models.backend import Triaged
from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.output.sections import SectionReader
from briskgate.gateway.output.stopping.deadline import too_late
from briskgate.gateway.request import Prompt, Request
from briskgate.pool.dispatch import Dispatcher
from briskgate.protocol import Generate, Logprobs, Scores, Token


class TokenDecoder:
    """It is called from the loop that reads a worker's socket, so it never raises."""

    def __init__(
        self,
        request: Request,
        index: int,
        sequence: Generate,
        detokenizer: Detokenizer,
        sections: SectionReader | None,
        pipeline: Pipeline,
        dispatcher: Dispatcher,
        triaged: Triaged,
    ) -> None:
        self._triaged = triaged
        self._sequence = sequence
        self._detokenizer = detokenizer
        self._sections = sections
        self._pipeline = pipeline
        self._dispatcher = dispatcher
        self._choice = pipeline.choices[index]
        self._counts_prompt = index % request.n == 0  # a prompt counts once for all its choices
        self._is_limit_asked_for = sequence.max_tokens == request.max_tokens
        self._unmatched = len(sequence.prediction)  # predicted tokens that have not appeared
        self._wants_no_token = request.max_tokens == 0  # a worker always chooses one
        self._scores_prompt = request.scores_prompt
        self._scored = 0  # of the prompt's tokens
        self._echo_length = 0  # the characters of those
        if request.scores_prompt:
            self._begin_echo(request.prompts[index // request.n])

    def on_start(self, at: float) -> None:
        self._pipeline.generation.emit(Started(at))

    def on_token(self, token: Token) -> None:
        try:
            if not self._choice.has_ended:
                self._count(token)
                self._decode(token)
        except Exception as error:
            self._pipeline.fail(error)
        if self._choice.has_ended:  # free its place at once, since other choices may go on
            self._dispatcher.cancel(self._sequence.id)

    def on_scores(self, scores: Scores) -> None:
        new = scores.logprobs[self._scored - scores.start :]
        self._choice.add_prompt_logprobs(list(map(self._describe_echoed, new)))

    def on_failure(self, error: RequestError) -> None:
        if isinstance(error, TooLateError):
            self._pipeline.expire([self._choice], too_late(str(error)))
        else:
            self._pipeline.fail(error)

    def _decode(self, token: Token) -> None:
        if self._wants_no_token:
            self._choice.announce_end("max_tokens")
            self._choice.finish()
            return
        offset = self._echo_length + self._choice.length
        logprobs = [self._describe(token.token, token.logprobs, offset)] if token.logprobs else []
        if token.last and token.token in self._sequence.end_tokens:
            # Evaluation tools take the last entry after an echo for the reply's, and drop it.
            kept = logprobs if self._scores_prompt else []
            self._choice.add("", kept, [], "json" if token.is_closing else "end_token")
            return
        end = self._end_reason(token) if token.last else None
        if not self._sections:
            self._choice.add(self._detokenizer.add(token.token), logprobs, [], end)
            return
        piece = self._sections.read(token.token)
        kept = logprobs if piece.has_logprobs else []
        calls = list(piece.calls)
        self._choice.add(piece.text, kept, calls, end, piece.thought, piece.thought_tokens)

    def _end_reason(self, token: Token) -> StopReason:
        if token.is_closing:
            return "json"
        return "max_tokens" if self._is_limit_asked_for else "context_length"

    def _count(self, token: Token) -> None:
        """Predicted tokens count as rejected until they appear in the reply."""
        emit = self._pipeline.generation.emit
        if not self._choice.steps:
            emit(Usage(rejected_prediction_tokens=self._unmatched))
            if self._counts_prompt:
                emit(self._prompt_usage(token))
        if token.is_hurried:
            emit("hurried")
        if token.is_drafted:
            emit(Usage(drafted_tokens=1))
        if token.is_predicted and self._unmatched:
            self._unmatched -= 1
            emit(Usage(accepted_prediction_tokens=1, rejected_prediction_tokens=-1))

    def _prompt_usage(self, token: Token) -> Usage:
        """What triage has just computed for the same request saved it nothing."""
        prompt = self._sequence.prompt
        triaged = self._triaged
        cached = token.cached_tokens
        if cached <= common_length(list(triaged.tokens), prompt):
            cached = min(cached, triaged.cached_tokens)
        restored = min(cached, token.restored_tokens + triaged.restored_tokens)
        return Usage(len(prompt), cached, restored)

    def _begin_echo(self, prompt: Prompt) -> None:
        """Nothing comes before the first token to give it a logprob."""
        self._echo = codecs.getincrementaldecoder("utf-8")("replace")
        label = self._detokenizer.pieces.label(self._sequence.prompt[0])
        self._choice.add_prompt_logprobs([TokenLogprobs(Candidate(label, None), [], 0)])
        self._scored = 1
        # The tokenizer may have put a BOS or a space before the text.
        for piece in (label, label.removeprefix(b" ")):
            if not isinstance(prompt, str) or prompt[: len(piece)].encode().startswith(piece):
                self._echo_length = len(self._echo.decode(piece))
                break

    def _describe_echoed(self, logprobs: Logprobs) -> TokenLogprobs:
        entry = self._describe(self._sequence.prompt[self._scored], logprobs, self._echo_length)
        self._scored += 1
        self._echo_length += len(self._echo.decode(entry.chosen.piece))
        return entry

    def _describe(self, token: int, logprobs: Logprobs, offset: int) -> TokenLogprobs:
        label = self._detokenizer.pieces.label
        top = [Candidate(label(id_), logprob) for id_, logprob in logprobs.top]
        return TokenLogprobs(Candidate(label(token), logprobs.chosen), top, offset)
