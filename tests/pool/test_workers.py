"""Worker processes seen from outside: sharing, dying, and ending with the gateway."""

import contextlib
import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.real_model import real_model
from tests.support.server import CHAT, SCRIPTED, UNCACHED, cached_tokens, events, user
from tests.support.waiting import eventually

LONG = {"messages": user("x"), "min_tokens": 900, "max_tokens": 900}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_model_changed_on_disk_is_not_served_as_the_old_one(serve_scripted):
    server = serve_scripted()
    (worker,) = server.workers()
    Path(worker["model"], "config.json").write_text(json.dumps({"step_seconds": 0.001}))
    os.kill(worker["pid"], signal.SIGKILL)
    eventually(lambda: "has changed on disk" in server.log)
    assert server.http.get("/ready").status_code == 503
    assert server.http.get("/health").status_code == 200
    refused = server.chat("hi")
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")


def test_load_spreads_over_workers_and_a_chat_stays_with_its_history(serve_scripted):
    server = serve_scripted("--workers", 2, step_seconds=0.02)
    chats = [user(letter * 100) for letter in "abcd"]
    with contextlib.ExitStack() as streams:
        for chat in chats:
            create = server.sdk.chat.completions.create
            stream = create(model="", messages=chat, stream=True, extra_body={"min_tokens": 900})
            # A prompt that is still being read would count against its worker too.
            next(each for each in streams.enter_context(stream) if each.choices[0].delta.content)
        eventually(lambda: [worker["running"] for worker in server.workers()] == [2, 2])
    eventually(server.is_idle)
    for chat in chats:
        assert cached_tokens(server.chat("", messages=chat + user("more"), max_tokens=1)) > 100


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_threads_follow_affinity(serve_scripted):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        server = serve_scripted(command=SCRIPTED)  # a forked one has its parent's affinity
    finally:
        os.sched_setaffinity(0, allowed)
    assert server.workers()[0]["threads"] == 1


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_gateway(serve_scripted, ending):
    server = serve_scripted("--workers", 2, command=SCRIPTED)
    workers = server.children()
    assert len(workers) == 2
    os.killpg(server.process.pid, ending)  # as a terminal does
    server.process.wait(30)
    eventually(lambda: all(map(is_gone, workers)))
    assert "Traceback" not in server.log


def test_ctrl_c_lets_a_stream_finish(serve_scripted):
    server = serve_scripted(step_seconds=0.02)
    with server.sdk.chat.completions.create(
        model="", messages=user("y" * 40), stream=True
    ) as stream:
        next(stream)
        os.killpg(server.process.pid, signal.SIGINT)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "y" * 40
    assert server.process.wait(30) == 130


@pytest.mark.parametrize(("grace", "is_whole"), [(60, True), (0.1, False)])
def test_sigterm_refuses_new_work_and_gives_a_stream_its_grace(serve_scripted, grace, is_whole):
    server = serve_scripted("--grace-seconds", grace, step_seconds=0.03)
    body = {"messages": user("y" * 100), "stream": True}
    with server.http.stream("POST", CHAT, json=body) as stream:
        server.process.terminate()
        eventually(lambda: not server.is_listening())
        stream.read()
    chunks, done = events(stream)
    assert (done, "error" not in chunks[-1]) == (is_whole, is_whole)


def test_an_unfinished_upload_does_not_hold_up_the_exit(serve_scripted):
    server = serve_scripted()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        assert server.http.head("/health").status_code == 200
        os.killpg(server.process.pid, signal.SIGINT)
        eventually(lambda: "Finishing 1 requests" in server.log)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 130
    assert "Traceback" not in server.log


def test_a_second_ctrl_c_ends_a_stream_with_an_error(serve_scripted):
    server = serve_scripted(step_seconds=0.05)
    with server.http.stream(
        "POST", CHAT, json=LONG | {"stream": True}, headers=UNCACHED
    ) as response:
        lines = response.iter_lines()
        for _ in range(2):
            [next(lines) for _ in range(10)]
            os.killpg(server.process.pid, signal.SIGINT)
        assert "shutting_down" in list(filter(None, lines))[-1]
    server.process.wait(30)
    assert "Traceback" not in server.log


@pytest.mark.parametrize("stage", ["Fingerprinting", "Packing", "Compiling"])
def test_ctrl_c_while_loading_leaves_nothing_behind(serve, tmp_path, cache_dir, stage):
    (tmp_path / "fresh").mkdir()
    if stage != "Compiling":
        (tmp_path / "fresh/kernels").symlink_to(cache_dir / "kernels")
    flags = ("--model", real_model(), "--cache-dir", tmp_path / "fresh")
    server = serve(*flags, wait=False)
    eventually(lambda: stage in server.log, 600)
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/ready").status_code == 503
    assert server.chat("hi").json()["error"]["code"] == "model_loading"
    workers = server.children()
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(30) == 130
    assert [is_gone(worker) for worker in workers] == [True]
    assert not list(tmp_path.rglob("*.partial"))
    assert "Traceback" not in server.log
