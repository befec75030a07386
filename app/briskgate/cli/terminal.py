"""A chat in the terminal. Replies go to stdout and all else to stderr, so it can be piped."""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import httpx

from briskgate import sse
from briskgate.errors import StartupError, first_line

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not steer the terminal


class ChatError(Exception):
    pass


class Terminal:
    def __init__(
        self, url: str, key: str | None, system: str | None, fields: dict[str, Any]
    ) -> None:
        self._url, self._key, self._fields = (
            url.rstrip("/").removesuffix("/v1") + "/v1/",
            key,
            fields,
        )
        self._system = [{"role": "system", "content": system}] if system else []
        self._history: list[dict[str, str]] = []

    def run(self, message: str | None) -> None:
        try:
            headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            timeout = httpx.Timeout(None, connect=5)
            with httpx.Client(base_url=self._url, headers=headers, timeout=timeout) as self._http:
                models = _checked(self._http.get("models")).json()["data"]
                self._fields["model"] = self._fields["model"] or models[0]["id"]
                if message is None:
                    self._converse()
                else:
                    self._ask(message)
        except BrokenPipeError:  # whoever read the replies has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except UnicodeError:
            raise StartupError("The message or the key is not valid text.") from None
        except ChatError as error:
            raise StartupError(_printable(str(error))) from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
            raise StartupError(
                f"Cannot chat with {self._url}: {first_line(error)}. "
                "Start `briskgate serve`, or pass --url."
            ) from None

    def _converse(self) -> None:
        if is_typed := sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives `input` editing and history)
            _note(
                f"{self._fields['model']}. Ctrl-C stops a reply, /new starts again, Ctrl-D leaves."
            )
        with contextlib.suppress(EOFError):
            while (line := input("\n> " if is_typed else "").strip()) != "/exit":
                if line == "/new":
                    self._history, self._fields["conversation"] = [], None
                elif line:
                    try:
                        self._ask(line)
                    except (ChatError, httpx.TransportError) as error:
                        if not is_typed:
                            raise
                        _note(f"Failed: {error}")

    def _ask(self, message: str) -> None:
        asked, pieces = {"role": "user", "content": message}, list[str]()
        body = self._fields | {"messages": [*self._system, *self._history, asked], "stream": True}
        try:
            figures = self._stream(body | {"stream_options": {"include_usage": True}}, pieces)
        except KeyboardInterrupt:
            figures = "stopped by you"
        finally:
            if pieces:
                print(flush=True)
        _note(figures)
        if not self._fields["conversation"]:
            self._history += [asked, {"role": "assistant", "content": "".join(pieces)}]

    def _stream(self, body: dict[str, Any], pieces: list[str]) -> str:
        """Prints the reply and adds it to `pieces`. Returns its figures."""
        sent, first, reason = time.perf_counter(), 0.0, None
        with self._http.stream("POST", "chat/completions", json=body) as response:
            for chunk in _chunks(_checked(response)):
                if "error" in chunk:
                    raise ChatError(chunk["error"]["message"])
                if usage := chunk.get("usage"):
                    now, cache = time.perf_counter(), response.headers.get("x-cache")
                    return _figures(
                        usage, (first or now) - sent, now - (first or now), cache, reason
                    )
                reason = chunk["choices"][0]["stop_reason"]
                if text := chunk["choices"][0]["delta"].get("content"):
                    first = first or time.perf_counter()
                    pieces.append(text)
                    print(_printable(text), end="", flush=True)
        raise ChatError("The connection closed before the reply ended.")


def _chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    events = sse.EventReader()
    for data in response.iter_bytes():
        yield from (json.loads(event) for event in events.feed(data) if event != sse.DONE)


def _checked(response: httpx.Response) -> httpx.Response:
    if response.status_code == 401:
        raise ChatError("The server needs a valid API key. Pass --api-key.")
    if response.is_error:
        raise ChatError(json.loads(response.read())["error"]["message"])
    return response


def _figures(
    usage: dict[str, Any], wait: float, seconds: float, cache: str, reason: str | None
) -> str:
    later_tokens, reused = (
        usage["completion_tokens"] - 1,
        usage["prompt_tokens_details"]["cached_tokens"],
    )
    rate = (
        f"{later_tokens / seconds:.0f} tokens/s, "
        if cache != "HIT" and later_tokens and seconds
        else ""
    )
    return (
        f"first token {wait * 1e3:.0f} ms, {rate}reused {reused} of {usage['prompt_tokens']}, "
        f"cache {cache}, stop {reason}"
    )


def _printable(text: str) -> str:
    return CONTROLS.sub("", text)


def _note(text: str) -> None:
    text = _printable(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, file=sys.stderr, flush=True)
