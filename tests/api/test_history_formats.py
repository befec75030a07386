"""History that an earlier release stored opens whole."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from tests.support.server import text

BRANCH = "resp_dcdd43d63d15a6f09b9787b9b5323e5dad61e12ff3dd669ab56fb45e"


@pytest.fixture(params=["sqlite", "redis"])
def load(request, replica, tmp_path):
    def load(script):
        with contextlib.closing(sqlite3.connect(tmp_path / "history.sqlite3")) as db:
            db.executescript(script)
            rows = db.execute("SELECT key, field, value FROM fields").fetchall()
        if request.param == "sqlite":
            return replica("--data-dir", tmp_path)
        redis_server = request.getfixturevalue("redis_server")
        for key, field, value in rows:
            redis_server.call("HSET", f"briskgate:history:{key}", field, value)
        return replica("--redis-url", redis_server.url)

    return load


def dump(version):
    return Path(__file__).with_name(f"history_format_{version}.sql").read_text("utf-8")


def test_format_1(load):
    server = load(dump(1))
    assert server.sdk.conversations.retrieve("chat/1").metadata == {"k": "v"}
    last, *_ = items = server.sdk.conversations.items.list("chat/1").data
    assert (len(items), last.status) == (6, "incomplete")
    assert text(server.chat("<recite>", conversation="chat/1")) == "new|é 🦉|é 🦉|cut short|cut|"
    assert server.sdk.responses.retrieve(BRANCH).output_text == "right"
    more = server.sdk.responses.create(model="", input="<recite>", previous_response_id=BRANCH)
    assert more.output_text == "root|root|right|right|"


def test_a_newer_format_is_refused_and_not_overwritten(load):
    server = load(dump(1).replace('"format":1', '"format":99'))
    for _ in range(2):
        assert server.chat("hi", conversation="chat/1").json()["error"]["code"] == "newer_format"
