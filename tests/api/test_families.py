"""Each new kind of layer behind a real server: what holds for dense models holds for them."""

import json
import os
import signal

import pytest

from tests.support.families import write_family
from tests.support.redis_server import RedisServer
from tests.support.server import CHAT, REGENERATE, Server, cached_tokens, text, user
from tests.support.waiting import eventually

NAMES = ["granitemoe", "gpt_oss mxfp4", "gemma4 small", "qwen3_5", "lfm2"]
STORY = "".join(f"{n:03} " for n in range(32))  # long enough for a snapshot to be stored
# So few letters that a random model repeats itself, and drafts are often right.
LETTERS = {"logit_bias": dict.fromkeys(range(70, 73), 50), "max_tokens": 80}
pytestmark = pytest.mark.parametrize("model", NAMES)


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    """Each model is also served without speculation, as NAME plain."""
    folder = tmp_path_factory.mktemp("families")
    models = []
    for name in NAMES:
        model = {"model": str(write_family(folder / name, name)), "threads": 1}
        models += [model | {"name": name}, model | {"name": f"{name} plain", "speculation": False}]
    (folder / "config.yaml").write_text(json.dumps({"models": models}))
    redis = RedisServer(folder)
    flags = ("--config", folder / "config.yaml", "--cache-redis-url", redis.url)
    try:
        with Server(folder / "server", cache_dir, *flags) as server:
            yield server.wait_until_ready()
    finally:
        redis.stop()


def worker_of(server, model):
    return next(each for each in server.workers() if each["model"] == model)


def test_drafts_and_a_warm_prefix_change_no_reply(server, model):
    expected = text(server.chat(STORY, REGENERATE, model=f"{model} plain", **LETTERS))
    prediction = {"type": "content", "content": expected}
    for _ in range(2):
        reply = server.chat(STORY, REGENERATE, model=model, prediction=prediction, **LETTERS)
        assert text(reply) == expected
    assert cached_tokens(reply) >= len(STORY)
    assert server.metric("drafts_accepted_total", model=model) > 10
    assert worker_of(server, model)["runner"] == "cpu"


def test_a_grammar_holds(server, model):
    choices = ["north", "south"]
    assert text(server.chat("Which way?", model=model, guided_choice=choices)) in choices


def test_a_new_worker_restores_kv_from_redis_and_goes_on_with_the_same_text(server, model):
    body = {"model": f"{model} plain", "temperature": 1, "seed": 5, **LETTERS}
    expected = text(server.chat(STORY[::-1], REGENERATE, **body))
    blocks = {"name": "context_cache_blocks_total", "model": body["model"]}
    eventually(lambda: server.metric(**blocks, event="saved") > 5)
    pid = worker_of(server, body["model"])["pid"]
    os.kill(pid, signal.SIGSTOP)  # so that it surely dies with the request
    body |= {"messages": user(STORY[::-1]), "stream": True}
    with server.http.stream("POST", CHAT, json=body, headers=REGENERATE) as response:
        os.kill(pid, signal.SIGKILL)
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line[6:7] == "{"]
    assert "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks) == expected
    assert server.metric("sequences_moved_total", model=body["model"]) == 1
    eventually(lambda: server.metric(**blocks, event="restored") > 4)
