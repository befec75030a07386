"""What a plain install, which has no torch, does and refuses."""

import ast
import importlib.metadata
import json
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from briskgate.runners import hardware
from tests.support import tiny_models
from tests.support.server import BRISKGATE, ROOT, text

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
MODULES = importlib.metadata.packages_distributions()


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def modules_of(requirements):
    wanted = names(requirements)
    return {name for name, found in MODULES.items() if wanted & set(map(canonicalize_name, found))}


@pytest.fixture
def light(tmp_path):
    """The variables of a Python that cannot import what the extra adds."""
    hidden = sorted(modules_of(EXTRAS["torch"]))
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({hidden})"
    )
    return {"PYTHONPATH": f"{tmp_path}:{ROOT / 'app'}", "HF_HUB_OFFLINE": "1"}


def test_all_that_is_imported_is_declared():
    imported = set()
    for file in (ROOT / "app").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                found = [node.module] if isinstance(node, ast.ImportFrom) else [node.names[0].name]
                imported.add(found[0].partition(".")[0])
    declared = modules_of(PROJECT["dependencies"] + EXTRAS["torch"] + EXTRAS["otel"])
    assert imported - declared - sys.stdlib_module_names == {"briskgate"}
    assert "torch" not in names(PROJECT["dependencies"])


def test_it_serves_on_the_kernels(serve, light, tmp_path):
    model = tiny_models.write_model(tmp_path / "tiny")
    server = serve("--model", model, env=light, command=BRISKGATE)
    assert text(server.chat("hello", min_tokens=4, max_tokens=4))


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["tune", "some/model", "--data", "chats.jsonl", "--out", "out"], "tune"),
        (["compare", "some/model"], "tune"),
        (["check", "--model", "some/model", "--quantization", "none"], "torch"),
        (["check", "--model", "./no-weights-yet"], "torch"),
    ],
)
def test_what_needs_an_extra_stops_with_its_command(arguments, extra, light, tmp_path):
    (tmp_path / "no-weights-yet").mkdir()
    (tmp_path / "no-weights-yet/config.json").write_text(json.dumps({"model_type": "opt"}))
    env = light | {"HOME": str(tmp_path)}
    run = subprocess.run([*BRISKGATE, *arguments], env=env, cwd=tmp_path, capture_output=True)
    assert run.returncode == 1
    assert f"-m pip install 'briskgate[{extra}]'" in (run.stdout + run.stderr).decode()


def test_a_machine_with_a_gpu_is_told(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(hardware, "GPU_DRIVERS", [tmp_path])
    monkeypatch.setitem(sys.modules, "torch", None)
    (gpu,) = hardware.detect("auto").gpus
    assert "briskgate[torch]" in gpu.problem
    assert "pip install" in caplog.text
