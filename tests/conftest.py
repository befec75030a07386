import gc
import json
import os
import signal
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import settings

from briskgate.cli import main
from briskgate.runners import subprocess_task
from tests.support import scripted, torch_tasks
from tests.support.fake_upstream import KEY, FakeUpstream
from tests.support.real_model import real_model, require_default_model
from tests.support.redis_server import RedisServer
from tests.support.server import Server

pytest_plugins = ["tests.support.cache_dir"]

# These go first, so that no process is left to finish one alone. The first compiles the kernels,
# and the next three do not wait for that.
SLOWEST = [
    "test_bit_identity.py",
    "test_playground.py",
    "test_processes.py",
    "test_reload.py",
    "test_real_models.py",
    "test_clients.py",
    "test_compare.py",
    "test_prune.py",
    "test_tune.py",
    "test_source.py",
    "test_docs.py",
    "test_failover.py",
    "test_workers.py",
]

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.pop("HF_TOKEN", None)  # the tests use public models, and a hub of their own
# Otherwise each of hundreds of servers would compile our source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Test processes outnumber the cores, so an idle thread of torch's must sleep rather than spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Run in the background, pytest starts with SIGINT ignored, and its servers would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that are never freed, and need not be searched."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    def turn(item):
        return SLOWEST.index(item.path.name) if item.path.name in SLOWEST else len(SLOWEST)

    items.sort(key=turn)


@pytest.fixture(scope="session", autouse=True)
def _torch_tasks_in_this_process():
    """A subprocess would take ten seconds to import torch and transformers."""
    with pytest.MonkeyPatch.context() as patch:
        stand_in = SimpleNamespace(**vars(subprocess) | {"run": torch_tasks.run_here})
        patch.setattr(subprocess_task, "subprocess", stand_in)
        yield


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return scripted.write_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted_server(scripted_model, cache_dir, tmp_path_factory):
    """For tests that leave a server as they found it."""
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, cache_dir, "--model", scripted_model, scripted=True) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def real(tmp_path_factory, cache_dir):
    """A server of a real model, which is the default one if that can be downloaded."""
    with Server(tmp_path_factory.mktemp("real"), cache_dir, "--model", real_model()) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def smol(request):
    """A server of the default model."""
    require_default_model()
    return request.getfixturevalue("real")


@pytest.fixture
def serve(cache_dir, tmp_path):
    """Starts servers that end with the test."""
    servers = []

    def start(*flags, wait=True, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}", cache_dir, *flags, **options))
        return servers[-1].wait_until_ready() if wait else servers[-1]

    yield start
    for server in servers:  # all at once, since each takes a few tenths of a second
        server.process.terminate()
    for server in servers:
        server.close()


@pytest.fixture
def serve_scripted(serve, tmp_path_factory):
    def start(*flags, step_seconds=0.0, **options):
        model = scripted.write_model(tmp_path_factory.mktemp("scripted"), step_seconds=step_seconds)
        return serve("--model", model, *flags, scripted=True, **options)

    return start


@pytest.fixture
def start_redis(tmp_path):
    servers = []

    def start(*options, **more):
        servers.append(RedisServer(tmp_path, *options, **more))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def redis_server(start_redis):
    return start_redis()


@pytest.fixture(params=["sqlite", "redis"])
def store_flags(request, tmp_path):
    """For servers that share one store, of each kind in turn."""
    if request.param == "redis":
        return ["--redis-url", request.getfixturevalue("redis_server").url]
    return ["--data-dir", tmp_path / "shared"]


@pytest.fixture
def replica(serve, scripted_model):
    """Starts servers of one and the same scripted model."""
    return lambda *flags, **options: serve(
        "--model", scripted_model, *flags, scripted=True, **options
    )


@pytest.fixture
def briskgate(cache_dir, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, which spares it torch's import. Returns stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["briskgate", *map(str, arguments)])
        capsys.readouterr()
        main()
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")  # too late for this process
    monkeypatch.setenv("BRISKGATE_CACHE_DIR", str(cache_dir))
    monkeypatch.setenv("BRISKGATE_DEVICE", "cpu")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def front(serve, tmp_path):
    """Starts servers of upstreams. A `spare` gets only what the others cannot take, whatever their
    timings, which a busy machine would upset."""

    def start(*urls, spare=None, flags=(), more=(), each=None, env=None, wait=True, **own):
        common = {"api_key_env": "UPSTREAM_KEY", **(each or {})}
        upstreams = [{"url": url, **common} for url in urls]
        if spare:
            upstreams.append({"url": spare, "weight": 0, **common})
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


@pytest.fixture
def fixed_costs(monkeypatch):
    """In place of timings: eight rows cost about as much as one. A cost's `share` scales that."""

    def note(cost, rows, seconds):
        cost.is_known = True

    def seconds(cost, rows):
        return (1 + (rows / 8) ** 3) ** (1 / 3) * getattr(cost, "share", 1)

    monkeypatch.setattr("briskgate.engine.drafts.cost.PassCost.note", note)
    monkeypatch.setattr("briskgate.engine.drafts.cost.PassCost.trend", seconds)
