"""A program that follows the last release's docs keeps working, or has an upgrade step."""

import asyncio
import inspect
import json
import pkgutil
import re
from contextlib import closing

import httpx
import pytest
from pydantic import SecretStr
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from briskgate.api.app import create_app
from briskgate.api.server import Server, listen
from briskgate.configuration import configure
from briskgate.gateway.assembly import build_gateway
from tests.release import surface
from tests.release.stored import RELEASES
from tests.support.fake_upstream import FakeUpstream
from tests.support.server import CHAT, ROOT, text, user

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
    lost = without_an_upgrade_step(promised - lines)
    assert not lost, "\n".join(sorted(lost))
    assert without_an_upgrade_step({"flag serve --max-queue"})


def test_public_python_names_take_the_arguments_that_they_took():
    for name, then in json.loads((LAST / "signatures.json").read_text()).items():
        if not without_an_upgrade_step({name}):
            continue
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
