import json

import pytest

from tests.support.fake_upstream import KEY, FakeUpstream


@pytest.fixture
def front(serve, tmp_path):
    def start(*urls, flags=(), more=(), each=None, env=None, wait=True, **own):
        upstreams = [{"url": url, "api_key_env": "UPSTREAM_KEY", **(each or {})} for url in urls]
        models = [{"model": "remote", "upstreams": upstreams, **own}, *more]
        (tmp_path / "front.yaml").write_text(json.dumps({"models": models}))
        config = ("--config", tmp_path / "front.yaml", *flags)
        return serve(*config, env={"UPSTREAM_KEY": KEY, **(env or {})}, wait=wait, scripted=True)

    return start


@pytest.fixture
def fake():
    fakes = []
    yield lambda *arguments: fakes.append(FakeUpstream(*arguments)) or fakes[-1]
    for each in fakes:
        each.close()
