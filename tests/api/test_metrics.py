import re
import signal
import time

from briskgate.telemetry.metrics import Metrics
from tests.support.server import REGENERATE, ROOT
from tests.support.waiting import eventually


def test_requests_tokens_and_latencies_are_counted_by_cache_result(serve_scripted):
    server = serve_scripted()
    for _ in range(3):
        server.chat("abcd")
    server.chat("abcde", temperature=1)
    server.chat("<nan>")

    def by_cache(name):
        return [server.metric(name, cache=cache) for cache in ("hit", "miss", "bypass")]

    assert by_cache("response_cache_requests_total") == [2, 2, 1]
    assert by_cache("time_to_first_token_seconds_count") == [2, 1, 1]
    assert by_cache("e2e_request_latency_seconds_count") == [2, 1, 1]
    assert by_cache("inter_token_latency_seconds_count") == [0, 4, 5]
    assert server.metric("requests_total", outcome="completed") == 4
    assert server.metric("requests_total", outcome="failed") == 1
    assert server.metric("request_errors_total", status="500") == 1
    sources = ("computed", "worker", "response")
    assert [server.metric("prompt_tokens_total", source=each) for each in sources] == [10, 5, 14]
    assert server.metric("stop_reasons_total", reason="end_token") == 2
    assert server.metric("request_stage_seconds_count", stage="decode") == 2
    assert server.metric("batch_size_count") == server.metric("batch_size_sum") == 5 + 6 + 1
    assert server.metric("model_loads_total", outcome="ok") == server.metric("workers_ready") == 1
    assert server.metric("worker_resident_memory_bytes") > 10 * 2**20
    assert server.metric("generation_tokens_total") == 5 + 6


def test_misspelt_models_and_paths_make_no_new_series(scripted_server):
    scripted_server.http.get("/nowhere")
    before = len(scripted_server.samples())
    for n in range(200):
        assert scripted_server.chat("hi", model=f"model-{n}").status_code == 404
        assert scripted_server.http.get(f"/path-{n}").status_code == 404
    assert len(scripted_server.samples()) == before


def test_series_exist_before_their_first_event(serve_scripted):
    """Or `rate` would miss a new server's first burst."""
    server = serve_scripted("--requests-per-minute", 3)
    before = {(each.name, *each.labels.items()) for each in server.samples()}
    statuses = [server.chat(text).status_code for text in ("a", "a", "<nan>", "b")]
    assert statuses == [200, 200, 500, 429]
    assert {(each.name, *each.labels.items()) for each in server.samples()} == before
    assert server.metric("requests_shed_total", reason="rate_limit_exceeded") == 1
    assert server.metric("requests_total", outcome="shed") == 1


def test_reuse_is_counted_by_tier_and_an_idle_gateway_sees_redis_go(replica, redis_server):
    first, second = (replica("--redis-url", redis_server.url) for _ in range(2))
    first.chat("x" * 100, REGENERATE, max_tokens=1)
    eventually(lambda: first.metric("context_cache_blocks_total", event="saved") == 6)
    for _ in range(2):
        second.chat("x" * 100, REGENERATE, max_tokens=1)
    sources = ("computed", "redis", "worker")
    assert [second.metric("prompt_tokens_total", source=each) for each in sources] == [8, 96, 102]

    assert first.metric("redis_up", role="history") == 1
    redis_server.stop()
    eventually(lambda: first.metric("redis_up") == 0)
    redis_server.start()
    eventually(lambda: first.metric("redis_up") == 1)


def test_a_held_up_event_loop_shows_as_lag(scripted_server):
    before = scripted_server.metric("event_loop_lag_seconds_sum")
    scripted_server.process.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    scripted_server.process.send_signal(signal.SIGCONT)
    eventually(lambda: scripted_server.metric("event_loop_lag_seconds_sum") > before + 0.3)


async def test_the_docs_list_every_metric():
    names = re.findall(r"# TYPE briskgate_(\w+)", (await Metrics().render()).decode())
    docs = (ROOT / "docs/metrics.md").read_text()
    assert len(names) > 30
    assert [n for n in names if f"`{n}`" not in docs and not n.startswith("process_")] == []
