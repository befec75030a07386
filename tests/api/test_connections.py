"""Clients that send too much header, or too little of anything."""

import contextlib
import http.client
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from briskgate.api.connections import MAX_HEADER_BYTES, PROGRESS_BYTES
from tests.support import scripted
from tests.support.server import CHAT, Server, text, user

IMPATIENT = """
import runpy
from briskgate.api import connections
connections.PROGRESS_SECONDS = 1.5
connections.MAX_WAITING = 20
runpy.run_module("tests.support.scripted", run_name="__main__")
"""


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("impatient")
    model = scripted.write_model(folder, step_seconds=0.1)
    command = [sys.executable, "-c", IMPATIENT]
    with Server(
        folder / "s", cache_dir, "--model", model, scripted=True, command=command
    ) as server:
        yield server.wait_until_ready()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def reply(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read())


def post_head(length, path=CHAT):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


def drip_until_closed(connection, drop):
    connection.settimeout(0.2)
    for _ in range(150):
        try:
            connection.sendall(drop)
            if not connection.recv(1000):
                return True
        except TimeoutError:
            continue
        except ConnectionError:
            return True
    return False


@pytest.mark.parametrize(
    ("size", "status"), [(MAX_HEADER_BYTES, 200), (MAX_HEADER_BYTES + 1, 431), (32 * 2**20, 431)]
)
def test_a_header_over_the_limit_gets_431(scripted_server, size, status):
    start = b"GET /health HTTP/1.1\r\nX: "
    with connect(scripted_server) as connection:
        connection.sendall(start.ljust(size - 4, b"x") + b"\r\n\r\n")
        found, body = reply(connection)
    assert found == status
    assert status == 200 or body["error"]["code"] == "headers_too_large"


def test_each_request_on_a_connection_has_the_whole_limit(scripted_server):
    large = {"X-Large": "x" * 60_000}
    assert [text(scripted_server.chat("hi", large, user="u" * 100_000)) for _ in "abc"] == [
        "hi"
    ] * 3


def test_endless_trailers_and_pipelines_are_cut(scripted_server):
    chunked = f"POST {CHAT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ".encode()
    for start, drop in ((chunked, b"x" * 100_000), (b"", b"GET /health HTTP/1.1\r\n\r\n" * 5000)):
        with connect(scripted_server) as connection:
            connection.sendall(start)
            assert drip_until_closed(connection, drop)
    assert text(scripted_server.chat("hi")) == "hi"


def test_only_connections_without_progress_are_closed(impatient):
    def is_closed(start, drop):
        with connect(impatient) as connection:
            connection.sendall(start)
            return drip_until_closed(connection, drop)

    def upload_slowly():
        body = json.dumps({"messages": user("hi")}).encode().ljust(8 * PROGRESS_BYTES)
        with connect(impatient) as connection:
            connection.sendall(post_head(len(body)))
            for start in range(0, len(body), PROGRESS_BYTES):
                time.sleep(0.4)
                connection.sendall(body[start : start + PROGRESS_BYTES])
            return reply(connection)[0]

    def pause_between_requests():
        with connect(impatient) as connection:
            for pause in (0, 3):
                time.sleep(pause)
                connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
                status, _ = reply(connection)
            return status

    stallers = {
        "nothing": (b"", b""),
        "blank lines": (b"", b"\r\n"),
        "half a header": (b"GET /health HTTP/1.1\r\nX: ", b"x"),
        "half a second header": (b"GET /health HTTP/1.1\r\n\r\nGET /hea", b"x"),
        "a body by drops": (post_head(1000), b" "),
        "a refused body without end": (post_head(2**40), b" " * 5000),
    }
    with ThreadPoolExecutor(10) as threads:
        closed = {name: threads.submit(is_closed, *each) for name, each in stallers.items()}
        patient = [threads.submit(upload_slowly), threads.submit(pause_between_requests)]
        assert text(impatient.chat("x" * 30)) == "x" * 30  # which takes 3 s
    assert [name for name, future in closed.items() if not future.result()] == []
    assert [future.result() for future in patient] == [200, 200]


def test_the_stalest_of_too_many_idle_connections_make_room(impatient):
    with contextlib.ExitStack() as stack:
        connections = []
        for _ in range(30):
            connections.append(stack.enter_context(connect(impatient)))
            connections[-1].sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert reply(connections[-1])[0] == 200
        assert [each.recv(1) for each in connections[:10]] == [b""] * 10
        connections[10].sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert reply(connections[10])[0] == 200
