"""The compose file's commands and settings, run natively: two Redis, the gateway, Prometheus."""

import asyncio
import math
import re
import time
from bisect import bisect_left

import httpx
import psutil
import pytest
import redis
import yaml

from briskgate.telemetry.metrics import LATENCY_BUCKETS
from tests.support import scripted, tiny_models
from tests.support.compose import NativeStack, compose_config
from tests.support.dashboard import DASHBOARD, PANELS, queries
from tests.support.programs import require_program
from tests.support.server import CHAT, ROOT, user
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def stack(tmp_path_factory, cache_dir):
    """It serves a tiny model on the real kernels, and fronts a slow one."""
    for program in ("redis-server", "prometheus", "wget"):
        require_program(program)
    folder = tmp_path_factory.mktemp("stack")
    (folder / "deploy").symlink_to(ROOT / "deploy")
    with scripted.serve(tmp_path_factory.mktemp("slow"), cache_dir, step_seconds=0.1) as slow:
        upstream = {"url": slow.url, "model": slow.workers()[0]["model"]}
        models = [
            {"model": str(tiny_models.write_model(folder / "tiny")), "name": "tiny", "threads": 1},
            {"model": "slow", "upstreams": [upstream]},
        ]
        (folder / "config.yaml").write_text(yaml.dump({"models": models}))
        (folder / ".env").write_text(f"BRISKGATE_CONFIG={folder}/config.yaml\n")
        stack = NativeStack(folder, compose_config(folder=folder)["services"])
        try:
            for name in ("redis", "cache", "prometheus", "gateway"):
                stack.start(name)
                eventually(lambda name=name: time.sleep(0.3) or stack.is_healthy(name), 600)
            eventually(lambda: ask(stack, "briskgate_workers_ready == 1"), 60)
            stack.first_tokens = asyncio.run(send_traffic(stack.url("gateway")))
            eventually(lambda: ask(stack, "sum(briskgate_requests_total) == 46"), 60)
            yield stack
        finally:
            stack.close()


async def send_traffic(url):
    """Returns the slow model's times to first token."""

    async def first_token(number):
        body = {
            "model": "slow",
            "messages": user(f"{number} " * 20),
            "max_tokens": 2,
            "stream": True,
        }
        started = time.perf_counter()
        async with http.stream("POST", CHAT, json=body) as response:
            # A keep-alive comment may come before the first token.
            events = (line async for line in response.aiter_lines() if line.startswith("data:"))
            return min([time.perf_counter() - started async for _ in events])

    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        tiny = {"model": "tiny", "messages": user("hello " * 9), "min_tokens": 4, "max_tokens": 4}
        for extra in ({}, {}, {"conversation": "c"}, {"conversation": "c"}, {"temperature": 1}):
            (await http.post(CHAT, json=tiny | extra)).raise_for_status()
        assert (await http.post(CHAT, json=tiny | {"model": "typo"})).status_code == 404
        return await asyncio.gather(*map(first_token, range(40)))


def prometheus(stack, path, **query):
    reply = httpx.get(f"{stack.url('prometheus')}/api/v1/{path}", params=query, trust_env=False)
    assert reply.status_code == 200, (query, reply.text)
    return reply.json()["data"]


def ask(stack, query):
    """The values that are numbers."""
    values = (float(each["value"][1]) for each in prometheus(stack, "query", query=query)["result"])
    return [value for value in values if math.isfinite(value)]


@pytest.mark.parametrize("model", [".*", "tiny", "slow"])
def test_every_query_of_every_panel_returns_data(stack, model):
    asked = [(title, query) for title in PANELS for query in queries(title, model).values()]
    assert len(asked) > 35
    assert [title for title, query in asked if not ask(stack, query)] == []


def test_every_series_that_is_named_exists(stack):
    """`or vector(0)` would hide a misspelling from the test above."""
    text = str(DASHBOARD) + (ROOT / "deploy/prometheus/rules.yml").read_text()
    named = set(re.findall(r"(?<!:)briskgate_\w+", text))
    assert len(named) > 25
    assert named - set(prometheus(stack, "label/__name__/values")) == set()


def test_the_dashboards_p95_is_the_clients_to_within_a_bucket(stack):
    (shown,) = ask(stack, queries("Time to first token", "slow")["p95"])
    measured = sorted(stack.first_tokens)[37]
    assert abs(bisect_left(LATENCY_BUCKETS, shown) - bisect_left(LATENCY_BUCKETS, measured)) <= 1


def test_the_rules_record_and_nothing_is_down(stack):
    eventually(lambda: ask(stack, "job_model:briskgate_time_to_first_token_seconds:p95_5m"), 60)
    rules = [rule for group in prometheus(stack, "rules")["groups"] for rule in group["rules"]]
    assert [rule["name"] for rule in rules if rule["health"] == "err"] == []
    assert ask(stack, *queries("Down").values()) == [0]


def test_conversations_and_caches_are_each_in_their_own_kind_of_redis(stack):
    def look(name):
        with redis.Redis(port=stack.ports[name], decode_responses=True) as client:
            kinds = {key.split(":")[1] for key in client.scan_iter()}
            return kinds, client.info()["maxmemory_policy"], client.info()["aof_enabled"]

    assert look("redis") == ({"history", "history-index", "{usage}"}, "noeviction", 1)
    assert look("cache") == ({"{responses}", "{context}"}, "allkeys-lru", 0)
    assert "The Redis of" not in stack.log("gateway")


def test_nothing_runs_as_root_and_the_gateway_writes_to_its_volume(stack):
    assert 0 not in {psutil.Process(each.pid).uids().effective for each in stack.processes.values()}
    made = {path.name for path in (stack.folder / "gateway/models/briskgate").iterdir()}
    assert made >= {"weights", "kernels"}
    assert httpx.get(
        f"{stack.url('gateway')}/debug/profile?seconds=0.1&worker=0", trust_env=False
    ).text.startswith("<svg")
