import re

import openai
import pytest

from tests.support.server import bearer


def test_with_a_key_set_only_probes_and_metrics_are_open(replica):
    server = replica("--api-key", "sk-1", "--api-key", "team:with:colon")
    routes = server.http.get("/openapi.json", headers=bearer("sk-1")).json()["paths"]
    is_open = {
        path: server.http.request(method, re.sub(r"{\w+}", "x", path)).status_code != 401
        for path, methods in routes.items()
        for method in methods
    }
    assert {path for path in is_open if is_open[path]} == {"/health", "/ready", "/metrics"}

    keys = {"sk-1": 200, "with:colon": 200, "team:with:colon": 401, "sk-": 401, "sk-11": 401}
    assert {key: server.chat("hi", bearer(key)).status_code for key in keys} == keys
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        server.sdk.models.list()
    assert "sk-1" not in server.log


def test_only_an_admin_key_gets_the_metrics_that_name_tenants_and_upstreams(front, fake):
    upstream = fake()
    server = front(upstream.url, flags=["--api-key", "shop:s", "--admin-key", "ops:root"])
    server.chat("hi", bearer("s"))
    for headers in ({}, bearer("s"), {"Authorization": "Bearer"}, bearer("root")):
        page = server.http.get("/metrics", headers=headers).text
        assert 'time_to_first_token_seconds_count{cache="bypass",model="remote"} 1.0' in page
        shown = [each in page for each in ('"shop"', '"ops"', "tenant_cost", upstream.url)]
        assert shown == [headers == bearer("root")] * 4
    assert server.http.get("/metrics", headers=bearer("wrong")).status_code == 401


@pytest.mark.parametrize(
    "env", [{"BRISKGATE_API_KEY": ""}, {"BRISKGATE_APIKEY": "sk-1"}, {"BRISKGATE_CONFIG": ""}]
)
def test_a_key_that_did_not_arrive_stops_the_start(replica, env):
    server = replica(env=env, wait=False)
    assert server.process.wait(30)
    assert server.logs("would be open to all")


def test_listening_beyond_loopback_without_a_key_draws_a_warning(replica, scripted_server):
    server = replica("--host", "0.0.0.0", "--data-dir", "/dev/null/stop-here", wait=False)
    server.process.wait(30)
    assert ["Set --api-key" in each.log for each in (server, scripted_server)] == [True, False]
