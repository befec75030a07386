"""One sequence, from its admission to its last token, on however many workers that takes."""

import time
from typing import Protocol

from msgspec.structs import replace

from briskgate.errors import RequestError
from briskgate.protocol import Generate, Token


class Listener(Protocol):
    """Hears a sequence's tokens up to the last, or one failure, unless it cancels first."""

    def on_token(self, token: Token) -> None: ...

    def on_failure(self, error: RequestError) -> None: ...


class Flight:
    def __init__(self, request: Generate, listener: Listener) -> None:
        self.request, self.listener = request, listener
        self.tokens: list[int] = []
        self.prefixes: list[int] = []  # hashes, one per block of the prompt
        self.unread = 0  # a guess at the tokens to compute before its worker gives it one
        self.deaths = 0  # of workers that it was on
        self.strikes = 0  # of those, how many had it on trial, since its last token
        self.is_on_trial = False  # it has had no token since its worker died
        self.grounded_at = time.monotonic()

    def remainder(self) -> Generate:
        if not self.tokens:
            return self.request
        return replace(self.request, resumed=list(self.tokens), start_by=None)

    def on_token(self, token: Token) -> None:
        self.tokens.append(token.token)
        self.unread, self.strikes, self.is_on_trial = 0, 0, False
        self.listener.on_token(token)

    def note_death(self) -> None:
        self.deaths, self.strikes = self.deaths + 1, self.strikes + self.is_on_trial
        self.is_on_trial, self.grounded_at = True, time.monotonic()
