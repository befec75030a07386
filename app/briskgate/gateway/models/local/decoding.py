"""Turns one sequence's tokens into deltas, and decides where its text ends."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from briskgate.errors import RequestError, TooLateError
from briskgate.gateway.events import CallPiece, Candidate, Delta, StopReason, TokenLogprobs
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.local.model import EncodedPrompt
from briskgate.gateway.output.detokenizer import Detokenizer, Pieces
from briskgate.gateway.output.stopping.deadline import too_late
from briskgate.gateway.output.stopping.regex import TimeBudget
from briskgate.gateway.output.stopping.rules import RequestCutter
from briskgate.gateway.prompt.structure.grammar import Structure
from briskgate.gateway.request import Request
from briskgate.protocol import Generate, Logprobs, Token


class Shared(NamedTuple):
    """What the choices of a request have in common."""

    request: Request
    generation: Generation
    pieces: Pieces
    structure: Structure | None
    due: float | None
    regex_budget: TimeBudget


class Choice:
    """A token's text passes the call parser, if there are tools, and then the stopping rules."""

    cancel: Callable[[], None]  # set once it is submitted

    def __init__(self, index: int, job: Generate, prompt: EncodedPrompt, shared: Shared) -> None:
        self._index, self._job, self._echo = index, job, prompt.echo
        self._request, self._generation, self._pieces, structure, due, _ = shared
        spelled = structure.spelled_tokens if structure else frozenset()
        self._detokenizer = Detokenizer(self._pieces, at_start=prompt.is_blank, spelled=spelled)
        self._parser = structure.new_parser() if structure else None
        self._generated = self._length = 0
        self._unmatched = len(job.prediction)  # of its tokens
        self._has_ended = False
        self._cutter = RequestCutter(self._request, due, shared.regex_budget)
        if due:
            timer = asyncio.get_running_loop().call_later(due - time.perf_counter(), self._expire)
            self._generation.on_end.append(timer.cancel)

    def on_token(self, token: Token) -> None:
        generation, usage = self._generation, self._generation.usage
        generation.started_at = generation.started_at or token.started_at
        if not self._generated and self._index % self._request.n == 0:  # a prompt counts once
            usage.prompt_tokens += len(self._job.prompt)
            usage.cached_tokens += token.cached_tokens
            generation.restored_tokens += token.restored_tokens
        usage.completion_tokens += 1
        self._generated += 1
        self._count_prediction(token)

        text, logprobs, calls = "", list[TokenLogprobs](), list[CallPiece]()
        if not (token.last and token.token in self._job.end_tokens):
            if token.logprobs:
                logprobs = [self._describe(token.token, token.logprobs)]
            text = self._detokenizer.add(token.token)
            self._length += len(text)
        if self._parser:
            text, calls = self._parser.feed(text)
            if token.last and not self._request.output.must_call:
                text += self._parser.finish()
        reason = None
        if text or not self._has_calls:
            may_stop = self._generated > self._job.sampling.min_tokens
            try:
                text, reason = self._cutter.feed(text, may_stop=may_stop)
            except RequestError as error:
                return self._generation.fail(error)
        if reason:
            calls = []
        elif token.last or calls:
            text += self._cutter.finish()
            reason = self._own_reason(token) if token.last else None
        return self._push(Delta(self._index, text, logprobs, reason, calls))

    def on_failure(self, error: RequestError) -> None:
        if isinstance(error, TooLateError):
            self._expire(too_late(str(error)))
        else:
            self._generation.fail(error)

    @property
    def _has_calls(self) -> bool:
        return bool(self._parser and self._parser.calls)

    def _count_prediction(self, token: Token) -> None:
        """Its tokens count as rejected until they appear in the reply."""
        usage = self._generation.usage
        if self._generated == 1:
            usage.rejected_prediction_tokens += self._unmatched
        if token.is_predicted and self._unmatched:
            self._unmatched -= 1
            usage.accepted_prediction_tokens += 1
            usage.rejected_prediction_tokens -= 1

    def _expire(self, refusal: TooLateError | None = None) -> None:
        if not self._generation.usage.completion_tokens:
            self._generation.fail(refusal or too_late())
        elif not self._has_ended:
            self._push(Delta(self._index, self._cutter.expire(), [], "deadline"))

    def _push(self, delta: Delta) -> None:
        if self._echo:
            delta = Delta(delta.index, self._echo + delta.text, delta.logprobs, delta.stop_reason)
            self._echo = ""
        if delta.stop_reason:
            self._has_ended = True
            self.cancel()  # frees its slot, unless the worker has already
        self._generation.push(delta)

    def _own_reason(self, token: Token) -> StopReason:
        """Why the worker ended it."""
        if token.is_closing or token.token in self._job.end_tokens:
            return "tool_calls" if self._has_calls else "json" if token.is_closing else "end_token"
        return "max_tokens" if self._generated == self._request.max_tokens else "context_length"

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprobs:
        def candidate(id_: int, logprob: float) -> Candidate:
            return Candidate(self._pieces.label(id_), logprob)

        top = [candidate(*each) for each in logprobs.top]
        return TokenLogprobs(candidate(token, logprobs.chosen), top, self._length)
