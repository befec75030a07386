import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from briskgate.settings import Settings
from tests.support.cache_dir import compile_kernels
from tests.support.server import ROOT
from tests.support.tiny_models import write_model


def failure(server):
    assert server.process.wait(120) == 1
    assert "Traceback" not in server.log
    return server.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--workers", "0"], {}, "--workers is '0'"),
        ([], {"BRISKGATE_MAX_QUEUE": "many"}, "BRISKGATE_MAX_QUEUE is 'many'"),
        (["--model", ""], {}, "name is empty"),
        (["--model", "./missing"], {}, "./missing does not exist"),
        (["--model", "not a name"], {}, "neither a folder nor a model"),
        (["--model", "some/model"], {"HF_HUB_OFFLINE": "1"}, "Cannot download some/model"),
        (["--model", "."], {}, "has no config.json"),
        (["--device", "gpu"], {}, "'cuda:N'"),
        (["--config", "missing.yaml"], {}, "Cannot read missing.yaml"),
        (["--redis-url", "localhost"], {}, "redis://host:6379"),
        (["--data-dir", "/dev/null/data"], {}, "Choose another --data-dir"),
    ],
)
def test_a_start_that_cannot_work_ends_with_one_clear_line(serve, flags, env, words):
    assert words in failure(serve(*flags, env=env, wait=False))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--device cuda:99", "--device cuda:99 is not available"),
        ("--memory-budget-mb 100 --kv-cache-mb 200", "--memory-budget-mb leaves 100"),
    ],
)
def test_so_does_a_model_that_has_no_place_to_run(serve, tmp_path, flags, words):
    assert words in failure(serve("--model", write_model(tmp_path), *flags.split(), wait=False))


def test_a_port_in_use(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = serve("--port", taken.getsockname()[1], wait=False)
        assert "already in use" in failure(server)


def test_flags_win_over_variables(serve_scripted):
    env = {"BRISKGATE_WORKERS": "2", "BRISKGATE_THREADS": "3", "BRISKGATE_REDIS_URL": ""}
    server = serve_scripted("--threads", 1, env=env)
    assert [worker["threads"] for worker in server.workers()] == [1, 1]


def test_models_in_a_variable_are_separated_by_commas(monkeypatch):
    monkeypatch.setenv("BRISKGATE_MODEL", "a/b, c")
    assert Settings().model == ["a/b", "c"]


def test_a_built_wheel_serves_outside_the_checkout_on_the_same_kernels(
    serve, cache_dir, tmp_path, monkeypatch
):
    def run(*command):
        return subprocess.run(
            command, check=True, capture_output=True, text=True, cwd=tmp_path
        ).stdout

    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    venv.create(tmp_path / "env")
    python, (wheel,) = tmp_path / "env/bin/python", tmp_path.glob("*.whl")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    # Borrow the dependencies. A folder named in a .pth file does not pass on the editable install.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    installed = run(python, "-c", "import briskgate; print(briskgate.__file__)")
    assert Path(installed).resolve().is_relative_to(site.resolve())

    compile_kernels(cache_dir)
    server = serve(
        "--model", write_model(tmp_path / "model"), command=[tmp_path / "env/bin/briskgate"]
    )
    reply = server.chat("hi", min_tokens=3, max_tokens=3).json()
    assert reply["usage"]["completion_tokens"] == 3
    assert server.logs(f"curl {server.url}/v1/chat/completions")
    assert "Compiling" not in server.log
