import re

import openai
import pytest

from tests.support.server import bearer
from tests.support.waiting import eventually

KEYS = ("--api-key", "a:a", "--api-key", "a:a2", "--api-key", "b:b", "--api-key", "c:c")


def statuses(servers, keys):
    return [servers[n % len(servers)].chat("hi", bearer(k)).status_code for n, k in enumerate(keys)]


def test_requests_are_counted_by_tenant_across_replicas(replica, redis_server):
    flags = ("--redis-url", redis_server.url, *KEYS)
    env = {"BRISKGATE_REQUESTS_PER_MINUTE": "3,c:1"}
    servers = [replica(*flags, env=env), replica(*flags, env=env)]
    first = servers[0].chat("hi", bearer("a"), stream=True).headers
    assert (first["x-ratelimit-limit-requests"], first["x-ratelimit-remaining-requests"]) == (
        "3",
        "2",
    )
    assert re.fullmatch(r"(19|20)(\.\d+)?s", first["x-ratelimit-reset-requests"])
    assert statuses(servers, ["a", "a2", "a", "b", "c", "c"]) == [200, 200, 429, 200, 200, 429]

    with pytest.raises(openai.RateLimitError, match="3 requests a minute") as raised:
        servers[1].sdk.with_options(api_key="a").responses.create(model="", input="hi")
    assert 0 < int(raised.value.response.headers["retry-after"]) <= 20
    assert raised.value.response.headers["x-ratelimit-remaining-requests"] == "0"

    redis_server.stop()  # each goes on from what it last knew
    assert statuses(servers[1:], ["a", "b", "b", "b"]) == [429, 200, 200, 429]
    eventually(lambda: "without the shared count" in servers[1].log)


def test_tokens_are_charged_as_used_and_a_refused_request_uses_none(replica, store_flags):
    server = replica(*store_flags, "--tokens-per-minute", 100)
    assert server.chat("x" * 1100).status_code == 400
    first = eventually(lambda: (r := server.chat("x" * 200)).is_success and r)
    assert first.headers["x-ratelimit-limit-tokens"] == "100"
    refused = eventually(lambda: (r := server.chat("hi")).status_code == 429 and r)
    assert int(refused.headers["retry-after"]) > 150  # 404 tokens were used


def test_a_bucket_refills(replica, store_flags):
    server = replica(*store_flags, "--tokens-per-minute", 6000)
    eventually(lambda: server.chat("x" * 100).status_code == 429)
    eventually(lambda: server.chat("hi").status_code == 200)
