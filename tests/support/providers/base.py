"""What the scripted upstreams share: a server, a plan for a reply, and a record of a request."""

import base64
import contextlib
import hmac
import http.server
import json
import secrets
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tests.support.fake_upstream import KEY
from tests.support.providers.sdk_types import mismatch

CONTEXT = 200_000
MOST_OUTPUT = 128_000
# What every reply reports. The prompt's count includes the next two, and the output's the last.
PROMPT_TOKENS = 100
CACHED_TOKENS = 60
WRITTEN_TOKENS = 30
OUTPUT_TOKENS = 25
REASONING_TOKENS = 15


@dataclass
class Plan:
    text: str = ""
    thought: str = ""
    calls: list = field(default_factory=list)  # of names and arguments
    ending: str = ""  # "length" or "refusal", unless it ends by itself
    error: int = 0  # a status, in place of a reply
    breaks: bool = False  # with an error event, after its text
    wait: float = 0  # seconds from the headers to the first event
    pace: float = 0  # seconds between events
    events: list | None = None  # in its own API, in place of the rest


@dataclass
class Heard:
    """A request, in the terms of no one API."""

    body: dict
    headers: dict = field(default_factory=dict)
    system: str = ""
    said: list = field(default_factory=list)  # a role and a text for each
    media: list = field(default_factory=list)  # the media type of each, or its address
    calls: list = field(default_factory=list)  # names and arguments
    results: list = field(default_factory=list)  # their texts
    signed: list = field(default_factory=list)  # the thoughts whose signatures came back
    tools: dict = field(default_factory=dict)  # parameters by name
    must_call: bool = False
    schema: dict | None = None
    thinking: str | int | None = None  # an effort or a budget
    max_tokens: int | None = None

    @property
    def is_check(self):
        return self.said == [("user", "Hi")] and self.max_tokens in (1, 16)


class RefusedError(Exception):
    def __init__(self, message, status=400, **details):
        super().__init__(message)
        self.status = status
        self.details = details


def require(condition, message, **details):
    if not condition:
        raise RefusedError(message, **details)


def halves(text):
    return [each for each in (text[: len(text) // 2], text[len(text) // 2 :]) if each]


def media_type(url):
    return url.removeprefix("data:").partition(";")[0] if url.startswith("data:") else url


def count_tokens(body):
    return len(json.dumps(body)) // 4


class ScriptedUpstream(ABC):
    """Each of `plans` answers one request. With none left, or for a health check, `script` makes
    one from what is heard."""

    api: str
    model: str
    key_headers = ("authorization",)
    names_events = True

    def __init__(self, context=CONTEXT):
        self.context = context
        self.reset()
        self._secret = secrets.token_bytes(8)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.daemon_threads = True
        self._server.upstream = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def reset(self):
        self.plans = []
        self.script = lambda heard: Plan(self.api)
        self.heard = []
        self.refusals = []  # the message of each
        self.paths = []  # of its POSTs
        self.checks_types = True

    def entry(self, **keys):
        """As a config file lists it."""
        own = {"url": self.url, "api": self.api, "model": self.model}
        return own | {"api_key_env": "UPSTREAM_KEY"} | keys

    def sign(self, thought):
        """No other upstream could have made it. As Gemini's must be, it is base64."""
        return base64.b64encode(self._mark(thought.encode()) + thought.encode()).decode()

    def thought_of(self, signature):
        """None unless it is one of its own, unchanged."""
        with contextlib.suppress(ValueError):
            signed = base64.b64decode(signature.replace("-", "+").replace("_", "/"), validate=True)
            if signed[:32] == self._mark(signed[32:]):
                return signed[32:].decode()
        return None

    def check_type(self, kind, body):
        if self.checks_types and (found := mismatch(kind, body)):
            raise RefusedError(found)

    def answer(self, path, headers, body):
        """A JSON object, or a plan and its events."""
        if not any(headers.get(name, "").endswith(KEY) for name in self.key_headers):
            raise self.wrong_key()
        if body is None:
            return self.describe(path)
        self.paths.append(path)
        if (whole := self.other_route(path, body)) is not None:
            return whole
        heard = Heard(body, headers)
        self.hear(path, heard)
        if count_tokens(body) > self.context:
            raise self.overflow(count_tokens(body))
        self.heard += [] if heard.is_check else [heard]
        plan = self.plans.pop(0) if self.plans and not heard.is_check else self.script(heard)
        if plan.error:
            raise RefusedError("As planned.", plan.error)
        return plan, plan.events or list(self.events(plan, heard))

    def wrong_key(self):
        return RefusedError("Incorrect API key provided.", 401)

    @abstractmethod
    def describe(self, path):
        """The answer to a GET."""

    @abstractmethod
    def other_route(self, path, body):
        """The answer to a POST that is not for a reply, or None."""

    @abstractmethod
    def hear(self, path, heard):
        """Fills in the record from its body. Raises RefusedError for a broken rule."""

    @abstractmethod
    def events(self, plan, heard): ...

    @abstractmethod
    def overflow(self, tokens): ...

    @abstractmethod
    def error_body(self, error): ...

    def _mark(self, data):
        return hmac.digest(self._secret, data, "sha256")


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _answer(self, body):
        upstream = self.server.upstream
        path = urlsplit(self.path).path.removeprefix("/v1/")
        headers = {name.lower(): value for name, value in self.headers.items()}
        status = 200
        try:
            answer = upstream.answer(path, headers, body)
        except RefusedError as error:
            upstream.refusals.append(str(error))
            status = error.status
            answer = upstream.error_body(error)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            is_whole = isinstance(answer, dict)
            self.send_header(
                "content-type", "application/json" if is_whole else "text/event-stream"
            )
            self.end_headers()
            if is_whole:
                self.wfile.write(json.dumps(answer).encode())
            else:
                self._stream(*answer)

    def _stream(self, plan, events):
        time.sleep(plan.wait)
        for event in events:
            name = f"event: {event['type']}\n" if self.server.upstream.names_events else ""
            data = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"{name}data: {data}\n\n".encode())
            time.sleep(plan.pace)

    def log_message(self, *_):
        pass
