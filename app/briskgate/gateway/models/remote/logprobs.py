"""An upstream's logprobs, in chat's form or in that of text completions."""

import msgspec

from briskgate.gateway.events import Candidate, TokenLogprobs
from briskgate.gateway.models.remote.errors import AttemptError

IMPOSSIBLE = -9999.0


class Entry(msgspec.Struct):
    token: str
    logprob: float | None = None
    raw: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: list["Entry"] | None = None

    def candidate(self) -> Candidate:
        piece = self.token.encode() if self.raw is None else bytes(each % 256 for each in self.raw)
        # Null is minus infinity, but for a prompt's first token, which has no alternatives.
        is_impossible = self.logprob is None and self.top_logprobs != []
        return Candidate(piece, IMPOSSIBLE if is_impossible else self.logprob)


class Logprobs(msgspec.Struct):
    content: list[Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    def of_tokens(self, offset: int) -> list[TokenLogprobs]:
        """`offset` is the length of the text before them."""
        found = []
        for entry in self.content or self._of_text():
            top = [each.candidate() for each in entry.top_logprobs or ()]
            found.append(TokenLogprobs(entry.candidate(), top, offset))
            offset += len(entry.token)
        return found

    def _of_text(self) -> list[Entry]:
        tokens = self.tokens or []
        tops = self.top_logprobs or [None] * len(tokens)
        return [
            Entry(token, logprob, None, [Entry(*each) for each in (top or {}).items()])
            for token, logprob, top in zip(tokens, self.token_logprobs or [], tops, strict=False)
        ]


def read_logprobs(given: object) -> Logprobs | None:
    try:
        logprobs = msgspec.convert(given, Logprobs) if given else None
    except (ValueError, OverflowError):
        raise AttemptError("it sent logprobs that cannot be read") from None
    return logprobs if logprobs and (logprobs.content or logprobs.tokens) else None
