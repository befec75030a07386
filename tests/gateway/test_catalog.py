"""Several models: aliases, lazy loading, idle unloading and the memory budget."""

import asyncio
import json

import psutil
import pytest

from tests.support import scripted
from tests.support.real_model import real_model
from tests.support.server import CHAT, UNCACHED, user
from tests.support.waiting import eventually


@pytest.fixture
def serve_models(serve, tmp_path):
    """Each model is scripted, and counts as its 100 MB of KV."""

    def start(*flags, step_seconds=0.0, **models):
        for name in models:
            (tmp_path / name).mkdir()
            scripted.write_model(tmp_path / name, step_seconds)
        config = {"kv_cache_mb": 100, "models": [{"model": n, **own} for n, own in models.items()]}
        (tmp_path / "briskgate.yaml").write_text(json.dumps(config))
        return serve("--config", tmp_path / "briskgate.yaml", *flags, scripted=True)

    return start


def loaded(server):
    return {
        m["name"] for m in server.http.get("/status").json()["models"] if m["state"] == "loaded"
    }


def use(server, *names):
    for name in names:
        assert server.chat("hi", UNCACHED, model=name).status_code == 200


def test_an_alias_is_the_same_model_and_nothing_else_loads(serve_models, scripted_model):
    server = serve_models(a={"aliases": ["gpt-4o-mini"]})
    assert [model.id for model in server.sdk.models.list()] == ["a", "gpt-4o-mini"]
    replies = [server.chat("hi", model=name) for name in ("a", "gpt-4o-mini", None)]
    assert [(r.json()["model"], r.headers["x-cache"]) for r in replies] == [
        ("a", "MISS"),
        ("a", "HIT"),
        ("a", "HIT"),
    ]
    assert server.chat("hi", model=str(scripted_model)).status_code == 404
    assert len(server.workers()) == 1


async def test_a_lazy_model_loads_once_however_many_wait(serve_models):
    server = serve_models(a={"lazy": True, "max_batch": 2, "max_queue": 8})
    assert server.children() == []
    assert server.http.get("/ready").status_code == 200
    async with server.async_http() as http:
        calls = (http.post(CHAT, json={"messages": user(str(n))}) for n in range(8))
        replies = await asyncio.gather(*calls)
    assert [r.json()["choices"][0]["message"]["content"] for r in replies] == list("01234567")
    assert eventually(lambda: server.log.count("Loaded a")) == len(server.workers()) == 1


def test_an_idle_model_unloads_but_a_busy_one_does_not(serve_models):
    server = serve_models(
        step_seconds=0.05, a={"lazy": True, "idle_timeout": 0.2}, b={"idle_timeout": 0.2}
    )
    with server.sdk.chat.completions.create(
        model="a", messages=user("x" * 50), stream=True
    ) as stream:
        pid = server.workers()[0]["pid"]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "x" * 50
    eventually(lambda: not psutil.pid_exists(pid))
    assert loaded(server) == {"b"}
    assert server.metric("worker_restarts_total") == 0
    use(server, "a")


def test_the_least_recently_used_makes_room(serve_models):
    lazy = {"lazy": True}
    server = serve_models("--memory-budget-mb", 350, fixed={}, a=lazy, b=lazy, c=lazy)
    use(server, "a", "b", "a", "c")
    assert loaded(server) == {"fixed", "a", "c"}
    assert len(server.children()) == 3


def test_a_load_waits_for_a_busy_model_to_finish(serve_models):
    server = serve_models(
        "--memory-budget-mb", 150, step_seconds=0.05, a={"lazy": True}, b={"lazy": True}
    )
    with server.sdk.chat.completions.create(
        model="a", messages=user("x" * 40), stream=True
    ) as stream:
        use(server, "b")
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "x" * 40
    assert loaded(server) == {"b"}


async def test_a_hung_load_holds_up_no_other_model_and_its_client_may_leave(serve_models, tmp_path):
    server = serve_models(a={"lazy": True}, b={"lazy": True})
    (tmp_path / "a/hold").touch()
    async with server.async_http() as http:
        body = {"model": "a", "messages": user("hi")}
        stuck = asyncio.create_task(http.post(CHAT, json=body))
        await asyncio.to_thread(eventually, server.workers)
        use(server, "b")
        assert loaded(server) == {"b"}
        stuck.cancel()
        await asyncio.wait([stuck])
    assert eventually(lambda: server.metric("requests_total", model="a", outcome="cancelled")) == 1
    (tmp_path / "a/hold").unlink()
    use(server, "a")


def test_a_failed_load_fails_its_callers_and_is_tried_again(serve_models, tmp_path):
    server = serve_models(a={"lazy": True}, b={})
    (tmp_path / "a/config.json").rename(tmp_path / "away")
    failed = server.chat("hi", model="a")
    assert (failed.status_code, failed.json()["error"]["code"]) == (503, "load_failed")
    assert "has no config.json" in failed.json()["error"]["message"]
    (tmp_path / "away").rename(tmp_path / "a/config.json")
    use(server, "b", "a")
    assert "Traceback" not in server.log


def test_a_lazy_model_is_fetched_and_checked_at_the_start(serve):
    mistyped = serve("--model", "./mistyped", "--lazy", wait=False)
    assert mistyped.process.wait(60) == 1

    server = serve("--lazy", "--model", real_model())
    fetches = server.log.count("from the Hugging Face Hub")
    assert server.chat("hi", max_tokens=1).status_code == 200
    assert fetches == server.log.count("from the Hugging Face Hub") == 1


def test_a_lazy_models_tokenizer_is_checked_at_the_start(serve, tmp_path):
    (scripted.write_model(tmp_path) / "tokenizer.json").write_text("{")
    server = serve("--model", tmp_path, "--lazy", scripted=True, wait=False)
    assert server.process.wait(30) == 1
    assert server.logs("Cannot read")
