"""One streamed chat request to any OpenAI-compatible server, timed as its user sees it."""

import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import httpx
import msgspec

from briskgate import sse
from briskgate.chat.messages import Json
from briskgate.errors import StartupError, first_line

SILENCE_SECONDS = 300


@dataclass(frozen=True)
class Target:
    name: str
    url: str  # ends in /v1, as a rule
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    fields: Json = field(default_factory=dict)  # added to every request


@dataclass
class Turn:
    text: str = ""
    tokens: int | None = None  # None if the server reports no usage
    prompt_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # of each chunk with text, in seconds
    seconds: float = 0.0
    failure: str | None = None
    other_model: str | None = None  # that answered in place of the one asked for

    @property
    def first_token(self) -> float:
        return self.arrivals[0] if self.arrivals else self.seconds

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens: int | None = None


class _Chunk(msgspec.Struct):
    model: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_CHUNKS = msgspec.json.Decoder(_Chunk)


class Client:
    def __init__(self, target: Target, cache_control: str | None) -> None:
        self._target = target
        self._model = target.model
        self.is_briskgate = False  # known from its first reply
        headers = {"Cache-Control": cache_control} if cache_control else {}
        self.http = httpx.AsyncClient(
            base_url=target.url,
            headers=headers | ({"Authorization": f"Bearer {target.key}"} if target.key else {}),
            timeout=httpx.Timeout(SILENCE_SECONDS, connect=10),
            # httpx looks over every idle connection for each request, so few are kept.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            trust_env=httpx.URL(target.url).host not in ("127.0.0.1", "localhost", "::1"),
        )

    async def find_model(self) -> str:
        """The one named, or else the first that the server lists."""
        if not self._model:
            try:
                response = await self.http.get("models")
                if not response.is_success:
                    raise StartupError(f"{self._target.name} answered {_refusal(response)}")
                self._model = str(response.json()["data"][0]["id"])
            except httpx.HTTPError as error:
                reason = first_line(error)
                raise StartupError(f"Cannot reach {self._target.name}: {reason}") from None
            except (ValueError, LookupError, TypeError):
                raise StartupError(f"{self._target.name} lists no model. Pass --model.") from None
        return self._model

    async def ask(self, messages: list[Json], fields: Json) -> Turn:
        body = {"model": self._model, "messages": messages, **fields, **self._target.fields}
        body = {name: value for name, value in body.items() if value is not None}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        turn, start = Turn(), time.perf_counter()
        try:
            async with self.http.stream("POST", "chat/completions", json=body) as response:
                if response.is_success:
                    self.is_briskgate = "x-dropped-turns" in response.headers
                    turn.failure = await _follow(response, turn, start)
                    if not self.is_briskgate or turn.other_model == self._model:
                        turn.other_model = None  # other servers add a date or a path to the name
                else:
                    await response.aread()
                    turn.failure = _refusal(response)
        except (httpx.HTTPError, msgspec.DecodeError, sse.EventTooLargeError) as error:
            turn.failure = f"{type(error).__name__}: {first_line(error)}"
        turn.seconds = time.perf_counter() - start
        return turn


async def _follow(response: httpx.Response, turn: Turn, start: float) -> str | None:
    """Returns why the reply is not whole."""
    events = sse.EventReader()
    is_whole = False
    async for data in response.aiter_bytes():
        now = time.perf_counter() - start
        for event in events.feed(data):
            chunk = _CHUNKS.decode(event) if event != sse.DONE else _Chunk()
            if chunk.error:
                return f"an error event: {_message(chunk.error)}"
            turn.other_model = turn.other_model or (chunk.model and _message(chunk.model))
            if usage := chunk.usage:
                turn.tokens, turn.prompt_tokens = usage.completion_tokens, usage.prompt_tokens or 0
            for choice in chunk.choices or ():
                is_whole = is_whole or bool(choice.finish_reason)
                if choice.delta and any(msgspec.structs.astuple(choice.delta)):
                    turn.text += choice.delta.content or ""
                    turn.arrivals.append(now)
    return None if is_whole else "a stream that ended with no finish_reason"


def _refusal(response: httpx.Response) -> str:
    try:
        return f"{response.status_code}: {_message(response.json()['error'])}"
    except (ValueError, LookupError, TypeError):
        return f"{response.status_code} {response.reason_phrase}"


def _message(error: Any) -> str:
    text = str(error.get("message", error) if isinstance(error, dict) else error)
    return "".join(each if each.isprintable() else " " for each in text[:300])
