"""Codex and Claude Code through a whole task, on each kind of model. `make agents` runs these."""

import json
import socket
from itertools import pairwise

import pytest

from tests.agents.programs import KEY, MODEL_NAMES, PROGRAMS
from tests.support import coding_task, fake_upstream
from tests.support.formats import published
from tests.support.providers import UPSTREAMS
from tests.support.tokenizers import save, write_byte_level
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def _only_loopback():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], (
        "use make agents"
    )


@pytest.fixture(params=PROGRAMS)
def program(request):
    return request.param


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "a.txt").write_text("hello\n")
    (folder / "b.txt").write_text("world\n")
    return folder


@pytest.fixture
def start(serve, tmp_path, program, project):
    def start(model):
        (tmp_path / "config.yaml").write_text(
            json.dumps({"models": [model | {"aliases": MODEL_NAMES}]})
        )
        flags = ("--config", tmp_path / "config.yaml", "--api-key", KEY)
        server = serve(*flags, env={"UPSTREAM_KEY": fake_upstream.KEY}, scripted=True)
        (tmp_path / "home").mkdir()
        return server, PROGRAMS[program](tmp_path / "home", project, server.url)

    return start


def begin(agent, project):
    assert agent.ask("Task begin!") == "Step after_run!"
    assert (project / "c.txt").read_text() == "goodbye\nworld\n"


def go_on(agent):
    agent.interrupt("Task wait!")
    assert agent.ask("Task resume!", resumes=True) == "Step after_resume!"
    assert agent.compact_and_ask("Task end!") == "Step after_end!"


def replies(server):
    """The log's lines for them. No request may have been refused."""
    lines = [json.loads(line) for line in server.log.splitlines() if '"method":"POST"' in line]
    assert [line for line in lines if line["status"] != 200] == []
    return [line for line in lines if "prompt_tokens" in line]


@pytest.mark.parametrize("api", UPSTREAMS)
def test_on_a_strict_upstream(start, program, project, api):
    with UPSTREAMS[api]() as upstream:
        upstream.takes_effort = False
        # Within one API the gateway adds nothing, and the agents are ahead of their makers' SDKs.
        upstream.checks_types = api != ("anthropic" if program == "claude" else "responses")
        upstream.script = lambda heard: coding_task.next_reply(program, project, str(heard.said))
        server, agent = start({"model": "m", "upstreams": [upstream.entry()]})
        begin(agent, project)
        last = upstream.heard[-1]
        assert "hello" in last.results[0]
        is_one_call = (program, api) == ("codex", "gemini")  # which Codex asks for with this model
        assert ("world" in last.results[1]) != is_one_call
        assert len(last.signed) == (0 if api == "openai" else 5)
        assert upstream.heard[4].calls[-1][0].split("__")[-1] in str(upstream.heard[3].body)
        go_on(agent)
        assert "greeting was changed" in str(upstream.heard[-1].said) + str(
            upstream.heard[-1].signed
        )
        assert replies(server)
        assert all("reasoning_" in each for each in upstream.refusals)
        assert len(upstream.refusals) <= 2


def test_on_a_local_model_a_turn_computes_only_what_is_new(start, program, project, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    tokenizer = write_byte_level(folder, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    save(tokenizer, folder, chat_template=published("qwen3_5_think"), eos_token="<|im_end|>")
    config = {
        "step_seconds": 0,
        "context": 2**17,
        "kv_blocks": 2**14,
        "task": [program, str(project)],
    }
    (folder / "config.json").write_text(
        json.dumps(config | {"vocab_size": tokenizer.get_vocab_size()})
    )
    (folder / "generation_config.json").write_text("{}")
    server, agent = start({"model": str(folder), "step_tokens": 4096})

    begin(agent, project)
    task = eventually(lambda: replies(server)[5:] and replies(server))
    shares = [
        after["cached_tokens"] / (before["prompt_tokens"] + before["completion_tokens"])
        for before, after in pairwise(task)
    ]
    go_on(agent)
    agent.ask("Task other!")
    server.close()  # so that its log is whole
    new_task = replies(server)[-1]
    reused = new_task["cached_tokens"] / new_task["prompt_tokens"]
    print(f"{program}: a turn reuses at least {min(shares):.1%}, and a new task {reused:.1%}")
    assert len(shares) == 5
    assert min(shares) >= 0.95
    assert reused > 0.7
