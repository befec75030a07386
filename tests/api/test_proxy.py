import socket

import httpx

from benchmarks.programs import nginx
from briskgate.api.server import listen
from tests.support.programs import require_program
from tests.support.server import CHAT, user


def test_chunks_pass_a_default_nginx_as_they_are_made(serve_scripted):
    program = require_program("nginx", "/usr/sbin/nginx")
    server, body = serve_scripted(step_seconds=0.1), {"messages": user("x" * 900), "stream": True}
    with (
        nginx([server.port], options="", program=program) as port,
        httpx.stream(
            "POST", f"http://127.0.0.1:{port}{CHAT}", json=body, trust_env=False
        ) as stream,
    ):
        lines = stream.iter_lines()
        next(line for line in lines if '"content":"x' in line)
        generated = server.workers()[0]["computed_tokens"] - 903
    assert generated < 12  # nginx's buffer would hold about 16


def test_accepted_connections_do_not_hold_small_writes_back():
    """Else a reply's body waits 40 ms for the client to acknowledge its headers."""
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
