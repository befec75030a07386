"""Counts, embeddings, listings, cache breakpoints, health and cost, in each provider's own way."""

import json

import pytest

from tests.support.providers import UPSTREAMS
from tests.support.providers.base import CONTEXT, MOST_OUTPUT, Plan
from tests.support.providers.clients import CLIENTS
from tests.support.server import text, user
from tests.support.waiting import eventually

MESSAGES = "/v1/messages"


def breakpoints(heard):
    return json.dumps(heard.body).count("cache_control")


def test_tokens_are_counted_by_the_providers_route(gateway, upstream):
    body = {"model": upstream.api, "system": "S", "messages": user("Hi")}
    response = gateway.http.post(f"{MESSAGES}/count_tokens", json=body)
    has_route = upstream.api != "openai"
    assert response.headers["x-token-count"] == ("exact" if has_route else "estimate")
    assert (len(upstream.paths), upstream.heard, upstream.refusals) == (has_route, [], [])


def test_embeddings_use_the_providers_route(gateway, upstream):
    texts = ["a" * length for length in range(1, 151)]
    response = gateway.http.post("/v1/embeddings", json={"model": upstream.api, "input": texts})
    if upstream.api == "anthropic":
        assert "has no route for embeddings" in response.json()["error"]["message"]
    else:
        assert [each["embedding"] for each in response.json()["data"]] == [
            [len(t), 1] for t in texts
        ]


@pytest.mark.parametrize("api", ["anthropic", "gemini"])
def test_listed_limits_are_shown_and_kept(gateway, upstreams, api):
    assert gateway.http.get(f"/v1/models/{api}").json()["max_model_len"] == CONTEXT
    text(gateway.chat("Hi", model=api, max_tokens=150_000))
    assert (upstreams[api].heard[-1].max_tokens, upstreams[api].refusals) == (MOST_OUTPUT, [])


def test_breakpoints_are_set_only_for_a_client_that_sets_none(gateway, upstreams, serve_models):
    upstream = upstreams["anthropic"]
    client = CLIENTS["openai"](gateway.url, "anthropic", system="S")
    for question in ("One", "Two", "Three"):
        client.ask(question)
    assert list(map(breakpoints, upstream.heard)) == [2, 3, 3]
    body = upstream.heard[-1].body
    marked = [body["system"], body["messages"][2]["content"], body["messages"][4]["content"]]
    assert all("cache_control" in blocks[-1] for blocks in marked)

    client.history[0]["content"] = [
        {"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}
    ]
    client.ask("Four")
    assert breakpoints(upstream.heard[-1]) == 1

    plain = serve_models({"model": "m", "upstreams": [upstream.entry(cache_breakpoints=False)]})
    text(plain.chat("Hi"))
    assert breakpoints(upstream.heard[-1]) == 0


def test_cost_knows_cache_reads_writes_and_reasoning(upstreams, serve_models):
    price = {"input": 10, "cached_input": 1, "cache_write": 20, "output": 50}
    server = serve_models(
        {"model": "m", "upstreams": [upstreams["anthropic"].entry()], "price": price}
    )
    text(server.chat("Hi"))
    (row,) = eventually(lambda: server.http.get("/v1/usage").json()["data"])
    counts = (
        "prompt_tokens",
        "cached_tokens",
        "cache_write_tokens",
        "completion_tokens",
        "reasoning_tokens",
    )
    assert [row[name] for name in counts] == [100, 60, 30, 25, 15]
    assert row["cost"] == pytest.approx((10 * 10 + 60 * 1 + 30 * 20 + 25 * 50) / 1e6)


@pytest.mark.parametrize("api", UPSTREAMS)
def test_hedging_failover_and_health_know_no_api(start_upstream, serve_models, api):
    first, second = start_upstream(api), start_upstream(api)
    entries = [first.entry(weight=1), second.entry(weight=0)]
    server = serve_models({"model": "m", "upstreams": entries, "hedge_after_ms": 200})
    first.plans = [Plan("slow", wait=2)]
    response = server.chat("Hi")
    assert (response.headers["x-served-by"], response.headers["x-passed-over"]) == (
        "m[1]",
        "m[0]=slow",
    )
    assert server.metric("hedges_won_total") == 1

    first.script = lambda _: Plan(error=503)
    for _ in range(3):
        assert text(server.chat("Hi")) == api
    eventually(lambda: server.metric("upstream_up", upstream=first.url) == 0)
    assert set(first.refusals + second.refusals) <= {"As planned.", "No such route."}


@pytest.mark.parametrize("api", UPSTREAMS)
def test_a_wrong_key_is_not_the_clients_fault(upstreams, serve_models, api):
    server = serve_models({"model": "m", "upstreams": [upstreams[api].entry(api_key_env=None)]})
    assert server.chat("Hi").status_code == 503


def test_an_unknown_api_stops_the_start(serve_models):
    server = serve_models(
        {"model": "m", "upstreams": [{"url": "http://127.0.0.1:9/v1", "api": "claude"}]}, wait=False
    )
    assert server.process.wait(30)
    assert server.logs("Use one of anthropic, gemini, openai, responses")
