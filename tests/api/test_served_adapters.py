"""A model's `adapters`, as clients and operators meet them."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import write_adapter
from tests.support.server import CHAT, ROOT, UNCACHED, bearer, cached_tokens, events, text, user
from tests.support.tiny_models import write_model
from tests.support.waiting import eventually

LENGTH = {"min_tokens": 12, "max_tokens": 12}
QUESTION = "the same long question for each " * 2


@pytest.mark.parametrize("processes", [1, 2])
def test_each_is_a_model_of_its_own_and_a_reload_changes_one(serve, tmp_path, processes):
    base = write_model(tmp_path / "base")
    for seed, name in enumerate(["ana", "bo", "cy"]):
        write_adapter(tmp_path / name, base, seed=seed)
    adapters = {"ana": "ana", "bo": {"adapter": "./bo", "price": {"output": 1e6}, "aliases": ["b"]}}
    model = {"model": "base", "system_prompt": "Be brief and kind. " * 3, "adapters": adapters}
    settings = {"admin_key": "ops:root", "api_key": "shop:k", "tenant_models": "shop:ana"}
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(settings | {"models": [model]}))
    server = serve("--config", config, "--processes", processes)
    server.http.headers.update(bearer("root"))
    (worker,) = server.workers()

    def ask(name, headers=None):
        return server.chat(QUESTION, headers, model=name, **LENGTH)

    first = {name: ask(name) for name in ("base", "ana", "bo")}
    replies = {name: text(each) for name, each in first.items()}
    assert len(set(replies.values())) == 3
    assert [cached_tokens(each) > 0 for each in first.values()] == [True, False, False]
    with ThreadPoolExecutor(3) as pool:
        again = list(pool.map(lambda name: ask(name, UNCACHED), replies))
    assert list(map(text, again)) == list(replies.values())
    assert all(map(cached_tokens, again))
    assert ask("b").json()["model"] == "bo"
    assert [ask(name, bearer("k")).status_code for name in replies] == [404, 200, 404]
    assert server.metric("tenant_cost_total") == server.metric("tenant_cost_total", model="bo") > 0

    shutil.copy(tmp_path / "cy/adapter_model.safetensors", tmp_path / "ana")
    model["adapters"] = {"ana": "ana", "cy": "cy"}
    long = {"model": "bo", "messages": user("go"), "min_tokens": 150, "max_tokens": 150}
    with server.http.stream("POST", CHAT, json=long | {"stream": True}) as stream:
        config.write_text(json.dumps(settings | {"models": [model]}))
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: ask("bo").status_code == 404, 120)
        stream.read()
    assert events(stream)[1]
    assert text(ask("ana")) == text(ask("cy")) != replies["ana"]
    assert text(ask("base", UNCACHED)) == replies["base"]
    assert [each["pid"] for each in server.workers()] == [worker["pid"]]

    model["adapters"]["broken"] = "base"
    config.write_text(json.dumps(settings | {"models": [model]}))
    error = eventually(lambda: server.http.get("/status").json()["reload"]["error"], 120)
    assert "broken: " in error
    assert "has no adapter_config.json" in error
    assert ask("cy").status_code == 200


def test_what_tune_wrote_answers_as_it_does_merged_and_with_its_own_template(serve, tmp_path):
    release = ROOT / "tests/release/0.2.0"
    tuned = shutil.copytree(release / "tuned", tmp_path / "tuned")
    (tuned / "chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    base = {"model": str(release / "base"), "lazy": True}
    models = [
        base | {"adapters": {"beside": "tuned"}},
        base | {"name": "merged", "adapter": "tuned"},
    ]
    (tmp_path / "config.yaml").write_text(json.dumps({"models": models}))
    server = serve("--config", tmp_path / "config.yaml")
    beside, merged = (
        server.chat("hello", model=name, min_tokens=1, max_tokens=1, logprobs=True).json()
        for name in ("beside", "merged")
    )
    assert (
        beside["usage"]["prompt_tokens"] == merged["usage"]["prompt_tokens"] == len("Q: hello A:")
    )
    ours, theirs = (each["choices"][0]["logprobs"]["content"][0] for each in (beside, merged))
    assert ours["logprob"] == pytest.approx(theirs["logprob"], abs=0.05)
