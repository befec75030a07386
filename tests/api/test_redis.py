"""Redis as operators set it up, and as it fails."""

import signal
import subprocess
from uuid import uuid4

import pytest

from benchmarks.programs import free_port
from briskgate.store.contracts import StoreError
from briskgate.store.redis.checkup import Checkup
from briskgate.store.redis.connection import Connection
from tests.support.server import CHAT, events, text, user
from tests.support.waiting import eventually

LONG = "long enough for its KV to be looked up and saved, "


def test_chat_goes_on_while_redis_hangs_then_is_down_then_is_back(replica, redis_server):
    server = replica("--redis-url", redis_server.url)

    def check_degraded(word):
        for n in range(5):
            assert text(server.chat(f"{word} {n} {LONG}")) == f"{word} {n} {LONG}"
        assert server.http.get("/ready").status_code == 200
        refusal = server.chat("hi", conversation="c", stream=True)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        status = server.http.get("/status").json()
        assert status["store"] == status["cache"] == {"kind": "redis", "healthy": False}

    redis_server.process.send_signal(signal.SIGSTOP)
    check_degraded("hung")
    redis_server.stop()
    check_degraded("down")
    for store, status in ((True, 503), (False, 200)):
        response = server.http.post("/v1/responses", json={"input": "a", "store": store})
        assert response.status_code == status
    assert server.http.delete("/v1/cache").status_code == 503
    # Only the first request waited, once for each cache.
    assert server.metric("store_errors_total", operation="read") == 1
    assert server.metric("context_cache_blocks_total", event="failed") == 3

    redis_server.start()
    assert text(server.chat("hi", conversation="c")) == "hi"
    eventually(lambda: server.log.count("cache is back") == 2)
    assert [server.chat(LONG).headers["x-cache"] for _ in range(2)] == ["MISS", "HIT"]
    eventually(lambda: server.metric("context_cache_blocks_total", event="saved"))
    assert "Traceback" not in server.log


def test_streams_flow_while_a_lookup_hangs(serve_scripted, redis_server):
    flags = ("--redis-url", redis_server.url, "--response-cache-mb", 0)
    server = serve_scripted(*flags, step_seconds=0.005)
    with server.http.stream("POST", CHAT, json={"messages": user("s" * 500), "stream": True}):
        eventually(lambda: server.metric("context_cache_blocks_total", event="saved"))
        redis_server.process.send_signal(signal.SIGSTOP)
        with server.http.stream(
            "POST", CHAT, json={"messages": user(LONG), "stream": True}
        ) as held:
            steps = set()

            def has_stepped_twice_while_it_waits():
                (worker,) = server.workers()
                steps.update([worker["steps"]] if worker["waiting"] else [])
                return len(steps) > 2

            eventually(has_stepped_twice_while_it_waits)
            held.read()
    assert events(held)[1]


def test_a_turn_that_cannot_be_stored_is_not_reported_complete(replica, redis_server):
    server = replica("--redis-url", redis_server.url)
    redis_server.call("CONFIG", "SET", "maxmemory", 1)
    assert server.chat("full", conversation="c").status_code == 503
    chunks, done = events(server.chat("full again", conversation="c", stream=True))
    assert (done, chunks[-1]["error"]["code"]) == (False, "store_unavailable")
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks[:-1])
    assert server.logs("maxmemory")


def test_it_starts_without_redis_and_finds_it_later(replica, redis_server):
    redis_server.stop()
    server = replica("--redis-url", redis_server.url)
    assert server.logs("Starting without the Redis of --redis-url")
    redis_server.start()
    assert text(server.chat("hi", conversation="c")) == "hi"


@pytest.mark.parametrize("is_split", [False, True])
def test_cache_pressure_evicts_no_conversation(replica, start_redis, is_split):
    main = start_redis()
    flags = ["--context-cache-mb", 0.01, "--response-cache-mb", 0.002]
    if is_split:
        lru = start_redis("--maxmemory-policy", "allkeys-lru")
        flags = ["--cache-redis-url", lru.url]
    server = replica("--redis-url", main.url, "--redis-prefix", "ours/", *flags)
    server.chat("kept", conversation="c")
    if is_split:
        lru.call("CONFIG", "SET", "maxmemory", lru.call("INFO")["used_memory"] + 100_000)
    for n in range(40):
        assert text(server.chat(f"{n} " * 150)) == f"{n} " * 150
    assert text(server.chat("<recite>", conversation="c")) == "kept|kept|"

    keys = main.call("KEYS", "*")
    assert all(key.startswith(b"ours/") for key in keys)
    if is_split:
        assert all(key.startswith((b"ours/history", b"ours/{usage}")) for key in keys)
        assert lru.call("INFO")["evicted_keys"] > 0
    else:
        values = [key for key in keys if b"}:v1:default" in key]
        assert 0 < sum(main.call("STRLEN", key) for key in values) <= 0.012 * 2**20


def test_a_redis_that_may_evict_stops_the_start_or_later_stores_no_turn(replica, redis_server):
    def set_policy(policy):
        redis_server.call("CONFIG", "SET", "maxmemory", "10gb", "maxmemory-policy", policy)

    set_policy("volatile-lru")
    refused = replica("--redis-url", redis_server.url, wait=False)
    assert refused.process.wait(30) == 1
    assert refused.logs("volatile-lru, which can evict conversations")

    set_policy("noeviction")
    server = replica("--redis-url", redis_server.url)
    assert text(server.chat("kept", conversation="c")) == "kept"
    set_policy("allkeys-lru")
    eventually(lambda: server.chat("hi", conversation="d").status_code == 503)
    eventually(lambda: "allkeys-lru, which can evict conversations" in server.log)
    assert len(server.http.get("/v1/conversations/c/items").json()["data"]) == 2
    assert server.http.delete("/v1/conversations/c").status_code == 200
    set_policy("noeviction")
    assert text(server.chat("again", conversation="c")) == "again"


async def test_each_setup_of_redis_is_refused_or_warned_of_or_taken(redis_server, caplog):
    async def findings(policy, maxmemory, ttl=60, query=""):
        redis_server.call("CONFIG", "SET", "maxmemory", maxmemory, "maxmemory-policy", policy)
        caplog.clear()
        checkup = Checkup(Connection(redis_server.url + query), ttl, 2**30)
        try:
            await checkup.check()
        except StoreError as error:
            return [f"refused: {error}"]
        finally:
            await checkup.close()
        return caplog.messages

    (warning,) = await findings("noeviction", 0)
    assert "--appendonly yes" in warning
    redis_server.call("CONFIG", "SET", "appendonly", "yes")
    assert await findings("noeviction", "2gb") == []
    assert await findings("allkeys-lru", 0) == []  # it is never full
    assert await findings("volatile-ttl", "2gb", ttl=0) == []
    assert await findings("allkeys-lru", "2gb", ttl=None) == []  # it holds only caches
    for policy, ttl in (("allkeys-lfu", 0), ("volatile-ttl", 60)):
        (refusal,) = await findings(policy, "2gb", ttl)
        assert refusal.startswith(
            f"refused: The Redis of --redis-url has maxmemory-policy {policy}"
        )
    (warning,) = await findings("noeviction", "100mb")
    assert "leaving little for conversations" in warning

    stated = "?maxmemory_policy=noeviction&client_name=ours"
    assert "can evict" in (await findings("allkeys-lru", "2gb", query=stated))[0]
    redis_server.call("ACL", "SETUSER", "default", "-info")
    assert "does not say whether it evicts" in (await findings("noeviction", 0))[0]
    assert await findings("noeviction", 0, query=stated) == []


def test_tls_and_a_password(replica, start_redis, tmp_path):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    start_redis(
        *("--requirepass", "p@ss/word", "--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", certificate, "--tls-key-file", key),
    )

    def url(password):
        return f"rediss://:{password}@127.0.0.1:{port}/1?ssl_ca_certs={certificate}"

    server = replica("--redis-url", url("p%40ss%2Fword"))
    assert text(server.chat(LONG, conversation="c")) == LONG

    def saves_a_new_prompt():  # on a busy machine, a first handshake outlasts the cache's patience
        server.chat(f"{uuid4()} {LONG}")
        return server.metric("context_cache_blocks_total", event="saved")

    eventually(saves_a_new_prompt)
    assert "word" not in server.log + server.http.get("/status").text

    wrong = replica("--redis-url", url("mistaken"), wait=False)
    assert wrong.process.wait(30) == 1
    assert wrong.logs("refused the user or password")
    assert "mistaken" not in wrong.log
