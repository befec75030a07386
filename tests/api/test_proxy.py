import socket
import threading

import httpx

from benchmarks.programs import nginx
from briskgate.api.server import listen
from tests.support.fake_upstream import chunk, event
from tests.support.programs import require_program
from tests.support.server import CHAT, user


def test_chunks_pass_a_default_nginx_as_they_are_made(front, fake):
    """The reply goes on only once its first word has come through."""
    program = require_program("nginx", "/usr/sbin/nginx")
    has_arrived = threading.Event()

    def reply():
        yield event(chunk("first"))
        yield event(chunk("in turn" if has_arrived.wait(30) else "held back", "stop"))

    upstream = fake()
    server = front(upstream.url)
    upstream.cues = [(200, {}, reply())]
    body = {"messages": user("hi"), "stream": True}
    with (
        nginx([server.port], options="", program=program) as port,
        httpx.stream(
            "POST", f"http://127.0.0.1:{port}{CHAT}", json=body, timeout=60, trust_env=False
        ) as stream,
    ):
        lines = stream.iter_lines()
        next(line for line in lines if '"content":"first' in line)
        has_arrived.set()
        assert "in turn" in "".join(lines)


def test_accepted_connections_do_not_hold_small_writes_back():
    """Else a reply's body waits 40 ms for the client to acknowledge its headers."""
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
