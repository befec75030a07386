"""Turns one sequence's tokens into deltas, and decides where its text ends."""

from collections.abc import Callable

from briskgate.errors import RequestError
from briskgate.gateway.events import Candidate, Delta, StopReason, TokenLogprobs
from briskgate.gateway.generation import Generation
from briskgate.gateway.model import EncodedPrompt
from briskgate.gateway.request import Request
from briskgate.gateway.text.detokenizer import Detokenizer, Pieces
from briskgate.gateway.text.stops import StopScanner
from briskgate.protocol import Generate, Logprobs, Token


class Choice:
    cancel: Callable[[], None]  # set once it is submitted

    def __init__(
        self,
        index: int,
        request: Request,
        job: Generate,
        prompt: EncodedPrompt,
        pieces: Pieces,
        generation: Generation,
    ) -> None:
        self._index, self._request, self._job = index, request, job
        self._pieces, self._generation = pieces, generation
        self._detokenizer = Detokenizer(pieces, at_start=prompt.is_blank)
        self._stops = StopScanner(request.stop)
        self._generated = self._length = 0
        self._echo = prompt.echo

    def on_token(self, token: Token) -> None:
        usage = self._generation.usage
        if not self._generated and self._index % self._request.n == 0:  # a prompt counts once
            usage.prompt_tokens += len(self._job.prompt)
            usage.cached_tokens += token.cached_tokens
        usage.completion_tokens += 1
        self._generated += 1

        text, logprobs, reason = "", [], self._limit_reached(token)
        if reason != "end_token":
            if token.logprobs:
                logprobs = [self._describe(token.token, token.logprobs)]
            text = self._detokenizer.add(token.token)
            self._length += len(text)
            text, stopped = self._stops.scan(text, self._generated > self._job.sampling.min_tokens)
            if stopped:
                reason = "stop_sequence"
                self.cancel()
        if reason:
            text += self._stops.flush()
        text, self._echo = self._echo + text, ""
        self._generation.push(Delta(self._index, text, logprobs, reason))

    def on_failure(self, error: RequestError) -> None:
        self._generation.fail(error)

    def _limit_reached(self, token: Token) -> StopReason | None:
        if not token.last:
            return None
        if token.token in self._job.end_tokens:
            return "end_token"
        return "max_tokens" if self._generated == self._request.max_tokens else "context_length"

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprobs:
        def candidate(id_: int, logprob: float) -> Candidate:
            return Candidate(self._pieces.label(id_), logprob)

        top = [candidate(*each) for each in logprobs.top]
        return TokenLogprobs(candidate(token, logprobs.chosen), top, self._length)
