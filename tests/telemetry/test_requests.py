"""Request ids, Server-Timing and the log."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.programs import free_port
from tests.support.redis_server import accepts
from tests.support.server import CHAT, ROOT, UNCACHED, bearer, timings, user
from tests.support.waiting import eventually


def test_every_reply_has_an_id_and_a_timing(serve_scripted):
    server = serve_scripted("--api-key", "k", "--cors-origin", "*")
    preflight = {"Origin": "http://a", "Access-Control-Request-Method": "POST"}
    replies = [
        server.chat("hi"),
        server.chat("hi", bearer("k"), stream=True),
        server.http.get("/nowhere", headers=bearer("k")),
        server.http.get("/health"),
        server.http.options(CHAT, headers=preflight),
    ]
    assert [each.status_code for each in replies] == [401, 200, 404, 200, 200]
    assert len({each.headers["x-request-id"] for each in replies}) == len(replies)
    assert all("total" in timings(each) for each in replies)
    assert server.logged(replies[0])["error_code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("given", "is_kept"),
    [(b"abc-123", True), (b'a"b c', False), (b"x" * 129, False), (b"\xe9", False)],
)
def test_a_clients_id_is_kept_if_it_is_plain(scripted_server, given, is_kept):
    returned = scripted_server.chat("hi", {"X-Request-Id": given}).headers["x-request-id"]
    assert returned == given.decode() if is_kept else re.fullmatch("req_[0-9a-f]{24}", returned)


def test_the_time_is_put_down_to_the_stage_that_took_it(serve_scripted):
    """Only lower bounds: each step sleeps 50 ms."""
    server = serve_scripted("--max-batch", 1, "--step-tokens", 16, "--lazy", step_seconds=0.05)
    assert "load" in timings(server.chat("a"))
    blocker = {"messages": user("b"), "min_tokens": 900, "stream": True}
    with ThreadPoolExecutor() as threads, server.http.stream("POST", CHAT, json=blocker) as running:
        eventually(lambda: server.metric("time_to_first_token_seconds_count") == 2)
        queued = threads.submit(server.chat, "c" * 45, max_tokens=5, conversation="mine")
        eventually(lambda: server.workers()[0]["waiting"])
        time.sleep(0.6)
    reply = queued.result()
    stages = timings(reply)
    assert list(stages) == ["store", "tokenize", "queue", "prefill", "decode", "total"]
    assert stages["queue"] > 500
    assert stages["prefill"] > 3 * 50
    assert stages["decode"] > 100
    assert stages.pop("total") >= sum(stages.values()) - 0.05
    assert {name: server.logged(reply)[f"{name}_ms"] for name in stages} == stages

    assert list(timings(running)) == ["store", "tokenize", "total"]  # all that had happened
    assert server.logged(running)["decode_ms"] > 500
    assert list(timings(server.chat("a"))) == ["store", "total"]


def test_the_log_is_json_and_holds_no_users_text(serve_scripted):
    server = serve_scripted("--log-format", "json", "--api-key", "shop:sk-secret")
    key = bearer("sk-secret")
    line = server.logged(server.chat("secret", key, stream=True))
    expected = {"status": 200, "outcome": "completed", "tenant": "shop", "cache": "miss"}
    expected |= {"prompt_tokens": 9, "completion_tokens": 7, "stop_reason": "end_token"}
    assert expected.items() <= line.items()
    assert server.logged(server.chat("hi", key, model="secret"))["outcome"] == "invalid"
    failed = server.logged(server.chat("ab<nan>", key, stream=True))
    assert (failed["level"], failed["status"], failed["error_status"]) == ("warning", 200, 500)
    assert "NaN" in failed["error"]
    assert server.logged(server.http.get("/a%0A%22b", headers=key))["path"] == '/a\n"b'
    server.http.get("/health")
    server.close()
    assert "secret" not in server.log
    assert "/health" not in server.log
    assert all("message" in json.loads(line) for line in server.log.splitlines())


def test_text_is_logged_on_request_and_stays_on_its_line(serve_scripted):
    server = serve_scripted("--log-text", "--log-format", "text")
    server.chat("one\n\x1b[2Jtwo")
    eventually(lambda: r"prompt='one\n\x1b[2Jtwo' reply='one\n\x1b[2Jtwo'" in server.log)


def test_a_warning_names_the_request_that_caused_it(replica, redis_server):
    server = replica("--redis-url", redis_server.url, "--log-level", "warning")
    redis_server.stop()
    server.chat("hi", UNCACHED)
    server.logged(server.chat("hi", {"X-Request-Id": "mine"}, conversation="c"))
    lines = [json.loads(line) for line in server.log.splitlines() if '"mine"' in line]
    assert [(each["request_id"], each["level"]) for each in lines] == [("mine", "warning")] * 2
    assert "stored history" in lines[0]["message"]


def test_a_stderr_that_nobody_reads_holds_up_neither_requests_nor_the_exit(
    scripted_model, tmp_path
):
    reader, writer = os.pipe()
    flags = ["--model", scripted_model, "--data-dir", tmp_path, "--port", port := free_port()]
    command = [sys.executable, "-m", "tests.support.scripted", "serve", *map(str, flags)]
    with subprocess.Popen(command, cwd=ROOT, stderr=writer) as process:
        try:
            eventually(lambda: accepts(port))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                for _ in range(400):  # a pipe holds under 200 such lines
                    assert http.get("/" + "x" * 200).status_code == 404
            process.terminate()
            process.wait(30)
        finally:
            process.kill()
    os.close(reader)
    os.close(writer)
