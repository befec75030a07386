"""A server of several processes, which from outside is one."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.fake_upstream import after, chunk, event
from tests.support.server import CHAT, CLIENT, SCRIPTED, UNCACHED, bearer, cached_tokens, text, user
from tests.support.waiting import eventually

TWO = ("--processes", 2)


@pytest.fixture
def each_front():
    """Gives a client for each front. Connections are dealt in turn, and these two are kept."""
    with ExitStack() as stack:

        def connect(server, **options):
            clients = [httpx.Client(base_url=server.url, **CLIENT, **options) for _ in range(2)]
            for client in map(stack.enter_context, clients):
                client.get("/health")
            assert len({pid_of(server, client.get("/v1/models")) for client in clients}) == 2
            return clients

        yield connect


def pid_of(server, response):
    return server.logged(response)["pid"]


def chat(client, message="hi", headers=None, **fields):
    return client.post(CHAT, json={"messages": user(message), **fields}, headers=headers)


def fronts(server):
    status = httpx.get(f"{server.url}/status", **CLIENT).json()
    return {each["pid"]: each["connections"] for each in status["processes"]}


def paused_stream(seconds):
    yield event(chunk("first "))
    yield from after(seconds, "last")


def test_work_spreads_evenly_and_is_counted_as_by_one(front, fake, each_front, store_flags):
    limits = ("--requests-per-minute", 20, "--tokens-per-day", 10**6)
    server = front(fake().url, flags=(*TWO, *store_flags, *limits))
    before = fronts(server)

    def ask(number):
        with httpx.Client(base_url=server.url, **CLIENT) as client:
            return chat(client, str(number), UNCACHED)

    started = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(39)))
    served = sum(each.status_code == 200 for each in replies)
    assert 20 <= served <= 21 + (time.monotonic() - started) / 3
    assert {each.status_code for each in replies} == {200, 429}
    assert {pid: count - before[pid] for pid, count in fronts(server).items()} == dict.fromkeys(
        before, 20
    )
    assert {pid_of(server, each) for each in replies} == set(before)

    server.http.close()
    for _ in range(2):
        with httpx.Client(base_url=server.url, **CLIENT) as server.http:
            assert server.metric("tenant_requests_total") == served
            assert server.metric("e2e_request_latency_seconds_count") == served
            assert server.metric("requests_shed_total") == 39 - served


def test_usage_turns_purges_and_erasure_reach_across(front, fake, each_front, store_flags):
    upstream = fake()
    server = front(upstream.url, flags=(*TWO, *store_flags))
    one, other = each_front(server)

    def caching(client):
        return chat(client, temperature=0, user="ana").headers["x-cache"]

    for forget in ("/v1/cache", "/v1/users/ana"):
        assert caching(one) == "MISS"
        eventually(lambda: caching(other) == "HIT")
        other.delete(forget).raise_for_status()
    assert caching(one) == "MISS"
    (row,) = other.get("/v1/usage").json()["data"]
    assert row["requests"] == server.metric("tenant_requests_total")

    upstream.cues += [(200, {}, after(0.5)), (200, {}, after(0.5))]
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda client: chat(client, conversation="c"), (one, other)))
    stored = sum(each.status_code == 200 for each in replies)
    assert {each.status_code for each in replies} <= {200, 409}
    assert len(one.get("/v1/conversations/c/items").json()["data"]) == 2 * stored > 0


def test_a_front_that_dies_costs_only_its_own_streams(front, fake, each_front):
    upstream = fake()
    server = front(upstream.url, flags=TWO, max_streams=2)
    clients = each_front(server)
    for client in clients:
        text(chat(client))
    doomed = pid_of(server, clients[0].get("/v1/models"))
    upstream.cues += [(200, {}, paused_stream(2)), (200, {}, paused_stream(2))]
    body = {"messages": user("hi"), "stream": True}
    with ExitStack() as stack:
        lost, kept = (stack.enter_context(each.stream("POST", CHAT, json=body)) for each in clients)
        assert server.chat("one too many").status_code == 429
        assert server.http.get("/status").json()["upstreams"][0]["streams"] == 2
        assert server.metric("tenant_requests_total") >= 2
        os.kill(doomed, signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            lost.read()
        assert b"last" in kept.read()

    eventually(lambda: len(now := fronts(server)) == 2 and doomed not in now and all(now.values()))
    assert server.logs(f"The process {doomed} ended with status -9")
    server.http.close()
    with httpx.Client(base_url=server.url, **CLIENT) as server.http:
        assert server.metric("tenant_requests_total") >= 3  # what it had counted stays
        upstream.cues += [(200, {}, after(0.3)), (200, {}, after(0.3))]
        with ThreadPoolExecutor(2) as pool:  # so its place among the streams is free again
            assert list(map(text, pool.map(server.chat, "ab"))) == ["late"] * 2


def test_a_reload_reaches_all_and_a_drain_waits_for_all(
    serve, fake, each_front, scripted_model, tmp_path
):
    upstream = fake()
    config = tmp_path / "config.yaml"
    models = [{"model": "remote", "upstreams": [upstream.url]}]
    config.write_text(json.dumps({"api_key": "shop:one", "models": models}))
    server = serve("--config", config, *TWO, scripted=True)
    clients = each_front(server, headers=bearer("one"))

    models.append({"model": str(scripted_model), "name": "local"})
    config.write_text(json.dumps({"api_key": "shop:two", "models": models}))
    for client in clients:
        client.headers.update(bearer("two"))
        eventually(lambda client=client: chat(client, model="local").status_code == 200, 60)
        assert chat(client, headers=bearer("one")).status_code == 401

    everyone = psutil.Process(server.process.pid).children(recursive=True)
    upstream.cues += [(200, {}, paused_stream(1)), (200, {}, paused_stream(1.5))]
    body = {"model": "remote", "messages": user("hi"), "stream": True}
    with ExitStack() as stack:
        streams = [stack.enter_context(each.stream("POST", CHAT, json=body)) for each in clients]
        os.killpg(server.process.pid, signal.SIGINT)  # as Ctrl-C does
        eventually(lambda: not server.is_listening())
        assert all(each.read().endswith(b"[DONE]\n\n") for each in streams)
    server.process.wait(30)
    assert psutil.wait_procs(everyone, 30)[1] == []
    assert "Traceback" not in server.log


def test_fronts_share_one_worker_and_end_with_their_parent(serve_scripted, each_front):
    server = serve_scripted(*TWO, step_seconds=0.01, command=SCRIPTED)  # so none is forked
    one, other = each_front(server)
    (worker,) = server.workers()
    long = "red green blue " * 9
    assert text(chat(one, long)) == long
    assert cached_tokens(chat(other, f"{long}again")) > 32
    assert chat(other, "x" * 5000).json()["error"]["code"] == "context_length_exceeded"
    assert [each["pid"] for each in server.workers()] == [worker["pid"]]

    with one.stream("POST", CHAT, json={"messages": user("y" * 400), "stream": True}) as left:
        next(left.iter_lines())
    eventually(server.is_idle)
    assert server.metric("generation_tokens_total") < 400

    everyone = [psutil.Process(pid) for pid in (worker["pid"], *fronts(server))]
    server.process.kill()
    eventually(lambda: all(not p.is_running() or p.status() == "zombie" for p in everyone))


def test_by_default_only_a_server_of_upstreams_has_several(front, fake, serve_scripted):
    unset = {"BRISKGATE_PROCESSES": ""}
    assert fronts(serve_scripted(env=unset)) == {}
    cores = min(len(os.sched_getaffinity(0)), 8)
    assert len(fronts(front(fake().url, env=unset))) in (range(2, cores + 1) if cores > 1 else [0])
