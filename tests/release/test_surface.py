"""A program that follows the last release's docs keeps working, or has an upgrade step."""

import asyncio
import inspect
import json
import pkgutil
import re
from contextlib import closing

import httpx
import numpy as np
import pytest
from pydantic import SecretStr
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from briskgate.api.app import create_app
from briskgate.api.server import Server, listen
from briskgate.configuration import configure
from briskgate.gateway.assembly import build_gateway
from briskgate.runners.cpu import families
from briskgate.runners.cpu.decoder import Decoder, Layer, Linear, Norm
from briskgate.runners.cpu.rope import read_rope
from tests.release import surface
from tests.release.stored import RELEASES
from tests.support.fake_upstream import FakeUpstream
from tests.support.server import CHAT, ROOT, text, user
from tests.support.tiny_models import all_logits, edit_config, load_runner, write_model

LAST = RELEASES[-1]


def without_an_upgrade_step(lost_lines):
    """A line's subject is its last name, less a metric's prefix, labels and type."""
    changelog = (ROOT / "CHANGELOG.md").read_text()
    steps = changelog.partition(f"### Upgrading from {LAST.name}\n")[2].partition("\n#")[0]
    named = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.+?)`", steps))))

    def subject(line):
        return re.findall(r"[\w-]+", line.partition("{")[0] if line.startswith("metric") else line)[
            -1
        ]

    return {line for line in lost_lines if subject(line).removeprefix("briskgate_") not in named}


def test_every_route_field_header_metric_flag_and_setting_exists_or_has_an_upgrade_step(
    serve, tmp_path, scripted_model, redis_server
):
    with closing(FakeUpstream()) as upstream:
        server = surface.start_server(serve, tmp_path, scripted_model, upstream, redis_server.url)
        lines = surface.http_lines(server) | surface.command_lines() | surface.python_lines()
    promised = set((LAST / "surface.txt").read_text().splitlines())
    assert without_an_upgrade_step(promised - lines) == set()
    assert without_an_upgrade_step({"flag serve --max-queue"})


def test_public_python_names_take_the_arguments_that_they_took():
    for name, then in json.loads((LAST / "signatures.json").read_text()).items():
        signature = inspect.signature(pkgutil.resolve_name(name))
        signature.bind(**dict.fromkeys(then["all"]))
        signature.bind(**dict.fromkeys(then["required"]))
        by_position = signature.bind_partial(*then["positional"]).arguments
        assert list(by_position) == then["positional"], name


@pytest.fixture
def configuration(tmp_path):
    with closing(FakeUpstream("embedded")) as upstream:
        config = {"models": [{"model": "remote", "upstreams": [upstream.url]}]}
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        yield configure({"config": tmp_path / "config.yaml", "data_dir": tmp_path})


async def test_a_program_can_mount_the_app(configuration):
    gateway = build_gateway(configuration)
    transport = httpx.ASGITransport(create_app(gateway, configuration.settings))
    await gateway.start()
    try:
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            assert text(await http.post(CHAT, json={"messages": user("hi")})) == "embedded"
    finally:
        await gateway.catalog.close()
        await gateway.close()
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_a_mounted_app_has_a_lifespan_open_paths_and_traces(configuration):
    settings = configuration.settings.model_copy(update={"api_key": [SecretStr("k")]})
    gateway = build_gateway(configuration)
    app = create_app(gateway, settings)
    with TestClient(app):  # which runs its lifespan
        pass
    with TestClient(Starlette(routes=[Mount("/llm", app)])) as http:
        assert http.get("/llm/health").status_code == 200
        assert http.get("/llm/v1/models").headers["x-request-id"]
        assert 'outcome="invalid"} 1.0' in http.get("/llm/metrics").text
    asyncio.run(gateway.close())


async def test_a_program_can_run_the_server(configuration, monkeypatch):
    for name in ("freeze", "set_threshold"):  # which would outlast this test
        monkeypatch.setattr(f"gc.{name}", lambda *_: None)
    is_ready = asyncio.Event()
    server = Server(build_gateway(configuration), configuration.settings, is_ready.set)
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{CHAT}"
        serving = asyncio.create_task(server.serve([listener]))
        await asyncio.wait_for(is_ready.wait(), 60)
        async with httpx.AsyncClient(trust_env=False) as http:
            reply = await http.post(url, json={"messages": user("hi")})
        server.should_exit = True
        await serving
    assert text(reply) == "embedded"


def describe_own_family(checkpoint):
    """As a user would write it, for one size of a model like Llama."""

    def norm(name):
        return Norm(checkpoint.tensor(f"model.{name}.weight", 72))

    def linear(name, outputs=72, inputs=72):
        return Linear(checkpoint.tensor(f"model.layers.0.{name}_proj.weight", outputs, inputs))

    layer = Layer(
        attention_norm=norm("layers.0.input_layernorm"),
        query=linear("self_attn.q"),
        key=linear("self_attn.k", outputs=24),
        value=linear("self_attn.v", outputs=24),
        score_scale=12**-0.5,
        output=linear("self_attn.o"),
        mlp_norm=norm("layers.0.post_attention_layernorm"),
        gate=linear("mlp.gate", outputs=100),
        up=linear("mlp.up", outputs=100),
        down=linear("mlp.down", inputs=100),
    )
    sizes = {"hidden_size": 72, "mlp_size": 100, "heads": 6, "kv_heads": 2, "head_size": 12}
    return Decoder(
        vocab_size=301,
        context=256,
        **sizes,
        activation="silu",
        eps=checkpoint.config["rms_norm_eps"],
        embedding=checkpoint.tensor("model.embed_tokens.weight", 301, 72),
        positions=read_rope(checkpoint.config, 12),
        layers=[layer],
        final_norm=norm("norm"),
        head=checkpoint.tensor("lm_head.weight", 301, 72),
    )


def test_a_family_that_a_user_added_still_runs(tmp_path, cache_dir, monkeypatch):
    folder = write_model(tmp_path, num_hidden_layers=1)
    as_llama = all_logits(load_runner(folder, cache_dir), [5, 6, 7])
    monkeypatch.setitem(families.FAMILIES, "own", describe_own_family)
    edit_config(folder, model_type="own")
    runner = load_runner(folder, cache_dir)
    assert runner.facts.runner == "cpu"
    assert np.array_equal(all_logits(runner, [5, 6, 7]), as_llama)
