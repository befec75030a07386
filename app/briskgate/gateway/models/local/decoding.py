"""Feeds one sequence's tokens to the pipeline, as text, and counts them."""

from briskgate.errors import RequestError, TooLateError
from briskgate.gateway.events import Candidate, StopReason, TokenLogprobs
from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.output.stopping.deadline import too_late
from briskgate.gateway.request import Request
from briskgate.pool.dispatch import Dispatcher
from briskgate.protocol import Generate, Logprobs, Token


class TokenDecoder:
    """It is called from the loop that reads a worker's socket, so it never raises."""

    def __init__(
        self,
        request: Request,
        index: int,
        sequence: Generate,
        detokenizer: Detokenizer,
        pipeline: Pipeline,
        dispatcher: Dispatcher,
    ) -> None:
        self._sequence = sequence
        self._detokenizer = detokenizer
        self._pipeline = pipeline
        self._dispatcher = dispatcher
        self._choice = pipeline.choices[index]
        self._counts_prompt = index % request.n == 0  # a prompt counts once for all its choices
        self._is_limit_asked_for = sequence.max_tokens == request.max_tokens
        self._unmatched = len(sequence.prediction)  # predicted tokens that have not appeared

    def on_token(self, token: Token) -> None:
        try:
            if not self._choice.has_ended:
                self._count(token)
                self._decode(token)
        except Exception as error:
            self._pipeline.fail(error)
        if self._choice.has_ended:  # free its place at once, since other choices may go on
            self._dispatcher.cancel(self._sequence.id)

    def on_failure(self, error: RequestError) -> None:
        if isinstance(error, TooLateError):
            self._pipeline.expire([self._choice], too_late(str(error)))
        else:
            self._pipeline.fail(error)

    def _decode(self, token: Token) -> None:
        if token.last and token.token in self._sequence.end_tokens:
            self._choice.add("", [], [], "json" if token.is_closing else "end_token")
            return
        logprobs = [self._describe(token.token, token.logprobs)] if token.logprobs else []
        text = self._detokenizer.add(token.token)
        self._choice.add(text, logprobs, [], self._end_reason(token) if token.last else None)

    def _end_reason(self, token: Token) -> StopReason:
        if token.is_closing:
            return "json"
        return "max_tokens" if self._is_limit_asked_for else "context_length"

    def _count(self, token: Token) -> None:
        """Predicted tokens count as rejected until they appear in the reply."""
        generation = self._pipeline.generation
        usage = generation.usage
        if not self._choice.pieces:
            generation.started_at = generation.started_at or token.started_at
            usage.rejected_prediction_tokens += self._unmatched
            if self._counts_prompt:
                usage.prompt_tokens += len(self._sequence.prompt)
                usage.cached_tokens += token.cached_tokens
                generation.restored_tokens += token.restored_tokens
        if token.is_predicted and self._unmatched:
            self._unmatched -= 1
            usage.accepted_prediction_tokens += 1
            usage.rejected_prediction_tokens -= 1

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprobs:
        label = self._detokenizer.pieces.label
        top = [Candidate(label(id_), logprob) for id_, logprob in logprobs.top]
        return TokenLogprobs(Candidate(label(token), logprobs.chosen), top, self._choice.length)
