"""An OpenAI-compatible server that misbehaves on cue."""

import contextlib
import http.server
import json
import threading
import time
from collections.abc import Iterator


def chunk(content=None, finish_reason=None, **delta):
    choice = {"index": 0, "delta": {"content": content, **delta}, "finish_reason": finish_reason}
    return {"choices": [choice]}


class FakeUpstream(http.server.ThreadingHTTPServer):
    """Each of `cues` is the answer to one request: (status, headers, body or a list of events).

    A body may also be an iterator of bytes, as may `models`, the answer to each check.
    """

    daemon_threads = True

    def __init__(self, name="fake", distance=0.0, *, is_deaf=False):
        """If deaf, it neither parses nor keeps what it is sent."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.distance, self.cues, self.requests = name, distance, [], []
        self.is_deaf = is_deaf
        self.models = {"data": []}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, {}, self.server.models)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.server.is_deaf:
            self.server.requests.append((time.monotonic(), dict(self.headers), json.loads(body)))
        usual = 200, {}, [chunk(self.server.name), chunk(finish_reason="stop")]
        self._answer(*(self.server.cues.pop(0) if self.server.cues else usual))

    def _answer(self, status, headers, body):
        time.sleep(self.server.distance)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if isinstance(body, Iterator):
            with contextlib.suppress(ConnectionError):
                self.wfile.writelines(body)
        elif isinstance(body, list):
            self.wfile.write(b": hello\r\n\r\n")
            self.wfile.write("".join(f"data:{json.dumps(each)}\r\n\r\n" for each in body).encode())
        else:
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
