"""The compose file's commands and settings, run natively: two Redis, the gateway, Prometheus."""

import asyncio
import json
import math
import re
import time
from bisect import bisect_left, bisect_right

import httpx
import psutil
import pytest
import redis
import yaml

from briskgate.telemetry.metrics import LATENCY_BUCKETS
from tests.support import scripted, tiny_models
from tests.support.cache_dir import compile_kernels
from tests.support.compose import NativeStack, compose_config
from tests.support.dashboard import DASHBOARD, PANELS, queries
from tests.support.programs import require_program
from tests.support.server import CHAT, ROOT, bearer, user
from tests.support.waiting import eventually

KEY = "sk-456"  # without it Prometheus would lack the series of tenants and upstreams
STEP_SECONDS = 0.1
SLOW_CHATS = 39  # so that no percentile falls between two of them


@pytest.fixture(scope="module")
def stack(tmp_path_factory, cache_dir):
    """It serves a tiny model on the real kernels, and fronts a slow one."""
    for program in ("redis-server", "prometheus", "wget"):
        require_program(program)
    folder = tmp_path_factory.mktemp("stack")
    (folder / "deploy").symlink_to(ROOT / "deploy")
    with scripted.serve(
        tmp_path_factory.mktemp("slow"), cache_dir, step_seconds=STEP_SECONDS
    ) as slow:
        upstream = {"url": slow.url, "model": slow.workers()[0]["model"]}
        models = [
            {"model": str(tiny_models.write_model(folder / "tiny")), "name": "tiny", "threads": 1},
            {"model": "slow", "upstreams": [upstream]},
        ]
        (folder / "config.yaml").write_text(yaml.dump({"models": models, "tokens_per_day": 10**9}))
        keys = f"BRISKGATE_ADMIN_KEY=ops:{KEY},other:sk-7"
        (folder / ".env").write_text(f"BRISKGATE_CONFIG={folder}/config.yaml\n{keys}\n")
        stack = NativeStack(folder, compose_config(folder=folder)["services"])
        compile_kernels(cache_dir)
        stack.seed("gateway", "models/briskgate/kernels", cache_dir / "kernels")
        try:
            for name in ("redis", "cache", "prometheus", "gateway"):
                stack.start(name)
                eventually(lambda name=name: time.sleep(0.3) or stack.is_healthy(name), 600)
            eventually(lambda: ask(stack, "briskgate_workers_ready == 1"), 60)
            stack.first_tokens = asyncio.run(send_traffic(stack.url("gateway")))
            eventually(lambda: ask(stack, f"sum(briskgate_requests_total) == {SLOW_CHATS + 6}"), 60)
            yield stack
        finally:
            stack.close()


async def send_traffic(url):
    """Returns how long each chat with the slow model waited for a token, by its request id."""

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
            waits = [time.perf_counter() - started async for _ in events]
        return response.headers["x-request-id"], waits[0]

    async with httpx.AsyncClient(
        base_url=url, headers=bearer(KEY), timeout=120, trust_env=False
    ) as http:
        tiny = {"model": "tiny", "messages": user("hello " * 9), "min_tokens": 4, "max_tokens": 4}
        for extra in ({}, {}, {"conversation": "c"}, {"conversation": "c"}, {"temperature": 1}):
            (await http.post(CHAT, json=tiny | extra)).raise_for_status()
        assert (await http.post(CHAT, json=tiny | {"model": "typo"})).status_code == 404
        return dict(await asyncio.gather(*map(first_token, range(SLOW_CHATS))))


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


def quantile_from_buckets(values, share):
    """As Prometheus estimates it: the values in a bucket are taken to be evenly spread."""
    values = sorted(values)
    rank = share * len(values)
    index = bisect_left(LATENCY_BUCKETS, values[math.ceil(rank) - 1])
    low, high = LATENCY_BUCKETS[index - 1 : index + 1]
    below = bisect_right(values, low)
    return low + (high - low) * (rank - below) / (bisect_right(values, high) - below)


@pytest.mark.parametrize("percent", [50, 95, 99])
def test_the_dashboard_shows_the_percentiles_of_the_logged_times(stack, percent):
    lines = map(json.loads, re.findall(r"^{.*", stack.log("gateway"), re.MULTILINE))
    logged = {line.get("request_id"): line.get("first_token_ms") for line in lines}
    seconds = [logged[id_] / 1000 for id_ in stack.first_tokens]
    # However slow the machine, a time is no shorter than a step, nor longer than its client's wait.
    waits = zip(seconds, stack.first_tokens.values(), strict=True)
    assert all(STEP_SECONDS <= each <= waited for each, waited in waits)

    (shown,) = ask(stack, queries("Time to first token", "slow")[f"p{percent}"])
    assert shown == pytest.approx(quantile_from_buckets(seconds, percent / 100))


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

    kept = {"history", "history-index", "history-bytes", "{usage}"}
    assert look("redis") == (kept, "noeviction", 1)
    assert look("cache") == ({"{responses}", "{context}"}, "allkeys-lru", 0)
    assert "The Redis of" not in stack.log("gateway")


def test_nothing_runs_as_root_and_the_gateway_writes_to_its_volume(stack):
    assert 0 not in {psutil.Process(each.pid).uids().effective for each in stack.processes.values()}
    assert list(stack.folder.glob("gateway/models/briskgate/weights/*.packed"))
    assert "Compiling" not in stack.log("gateway")  # so the kernels too are read from there
    profile = f"{stack.url('gateway')}/debug/profile?seconds=0.1&worker=0"
    assert httpx.get(profile, headers=bearer(KEY), trust_env=False).text.startswith("<svg")
