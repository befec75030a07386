"""The limit on the bytes that requests hold at once."""

import json
import socket
from contextlib import ExitStack

from tests.support.server import CHAT, bearer, text, user
from tests.support.waiting import eventually

BODY = 2**17


def test_large_requests_past_the_limit_are_refused_at_once_and_others_go_on(front, fake):
    keys = ["--api-key", "shop:s", "--api-key", "mall:m"]
    server = front(fake().url, flags=["--max-body-mb", BODY / 2**20, *keys])
    server.http.headers.update(bearer("s"))
    large = "x" * (BODY - 1000)
    stored = server.http.post("/v1/conversations", json={"items": user(large)}).json()["id"]

    def held():
        return server.http.get("/status").json()["bytes_in_flight"]["held"]

    with ExitStack() as uploads:
        for _ in range(32):
            upload = uploads.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            head = (
                f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nx-api-key: s\r\nContent-Length: {BODY}\r\n\r\n"
            )
            upload.sendall(head.encode())
        eventually(lambda: held() == 32 * BODY)
        in_chunks = iter([json.dumps({"messages": user(large)}).encode()])
        for refused in (
            server.chat(large),
            server.http.post(CHAT, content=in_chunks),
            server.chat("hi", conversation=stored),
        ):
            assert refused.json()["error"]["code"] == "too_many_bytes"
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert text(server.chat("hi")) == text(server.chat(large, bearer("m"))) == "fake"
    eventually(lambda: held() == 0)
    assert text(server.chat(large, conversation=stored)) == "fake"
