import contextlib
import json
from types import SimpleNamespace

import pytest

from tests.support.fake_upstream import KEY
from tests.support.providers import UPSTREAMS
from tests.support.server import Server

PRICE = {"input": 10, "cached_input": 1, "cache_write": 20, "output": 50}


@pytest.fixture(scope="session")
def _fronted(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("providers")
    with contextlib.ExitStack() as stack:
        upstreams = {api: stack.enter_context(kind()) for api, kind in UPSTREAMS.items()}
        models = [
            {"model": api, "upstreams": [each.entry()], "price": PRICE}
            for api, each in upstreams.items()
        ]
        (folder / "config.yaml").write_text(json.dumps({"models": models}))
        flags = ("--config", folder / "config.yaml")
        server = stack.enter_context(Server(folder, cache_dir, *flags, env={"UPSTREAM_KEY": KEY}))
        yield SimpleNamespace(server=server.wait_until_ready(), upstreams=upstreams)


@pytest.fixture
def gateway(_fronted):
    """It has a model for each API, under that API's name."""
    return _fronted.server


@pytest.fixture
def upstreams(_fronted):
    for each in _fronted.upstreams.values():
        each.reset()
    return _fronted.upstreams


@pytest.fixture(params=UPSTREAMS)
def upstream(request, upstreams):
    return upstreams[request.param]


@pytest.fixture
def start_upstream():
    with contextlib.ExitStack() as stack:
        yield lambda api, *arguments: stack.enter_context(UPSTREAMS[api](*arguments))


@pytest.fixture
def serve_models(serve, tmp_path):
    def start(*models, flags=(), **options):
        (tmp_path / "models.yaml").write_text(json.dumps({"models": models}))
        config = ("--config", tmp_path / "models.yaml", *flags)
        return serve(*config, env={"UPSTREAM_KEY": KEY}, scripted=True, **options)

    return start
