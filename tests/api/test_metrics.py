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
    assert server.metric("prompt_tokens_total") == 7 + 8
    assert server.metric("prompt_tokens_cached_total") == 5
    assert server.metric("generation_tokens_total") == 5 + 6


def test_misspelt_models_and_paths_make_no_new_series(scripted_server):
    scripted_server.http.get("/nowhere")
    before = len(scripted_server.samples())
    for n in range(200):
        assert scripted_server.chat("hi", model=f"model-{n}").status_code == 404
        assert scripted_server.http.get(f"/path-{n}").status_code == 404
    assert len(scripted_server.samples()) == before
