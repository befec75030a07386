"""An OpenAI-compatible server that misbehaves on cue."""

import contextlib
import http.server
import json
import threading
import time
from collections.abc import Iterator

KEY = "sk-upstream-secret"


def chunk(content=None, finish_reason=None, **delta):
    choice = {"index": 0, "delta": {"content": content, **delta}, "finish_reason": finish_reason}
    return {"choices": [choice]}


def event(fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def after(seconds, text="late"):
    """A body that begins only after a pause."""
    time.sleep(seconds)
    yield event(chunk(text, "stop"))


class FakeUpstream(http.server.ThreadingHTTPServer):
    """Each of `cues` is the answer to one request: (status, headers, body or a list of events).

    A body may also be an iterator of bytes, as may `models`, the answer to each check. With no cue
    left, `rule` may give one for a request's body.
    """

    daemon_threads = True

    def __init__(self, name="fake", distance=0.0, *, is_deaf=False):
        """If deaf, it neither parses nor keeps what it is sent."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = name
        self.distance = distance
        self.is_deaf = is_deaf
        self.cues = []
        self.rule = lambda _: None
        self.requests = []  # the time, headers and body of each
        self.paths = []
        self.models = {"data": []}
        self.loaded = {"models": []}  # as Ollama lists them
        self.models_status = 200
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def bodies(self):
        return [body for _, _, body in self.requests]

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        is_of_loaded = self.path == "/api/ps"
        self._answer(server.models_status, {}, server.loaded if is_of_loaded else server.models)

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not server.is_deaf:
            body = json.loads(body)
            server.requests.append((time.monotonic(), self.headers, body))
            server.paths.append(self.path)
        usual = 200, {}, [chunk(server.name), chunk(finish_reason="stop")]
        self._answer(*(server.cues.pop(0) if server.cues else server.rule(body) or usual))

    def _answer(self, status, headers, body):
        time.sleep(self.server.distance)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if isinstance(body, Iterator):
                self.wfile.writelines(body)
            elif isinstance(body, list):
                events = "".join(f"data:{json.dumps(each)}\r\n\r\n" for each in body)
                self.wfile.write(f": hello\r\n\r\n{events}".encode())
            else:
                self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
