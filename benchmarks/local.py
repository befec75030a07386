"""Loads a runner in this process, on the CPU, just as a worker would."""

from pathlib import Path
from typing import Any

from briskgate.protocol import Load
from briskgate.runners.loader import load_runner, plan_model
from briskgate.runners.runner import Runner

DEFAULTS: dict[str, Any] = {
    "device": "cpu",
    "threads": 2,
    "max_context": None,
    "kv_bytes": 2**30,
    "step_tokens": 512,
    "max_batch": 64,
}


def describe_load(model: str | Path, cache_dir: Path, **settings: Any) -> Load:
    return Load(model=str(model), cache_dir=str(cache_dir), **DEFAULTS | settings)


def load_local(model: str, cache_dir: Path, **settings: Any) -> Runner:
    load = describe_load(model, cache_dir, **settings)
    planned = plan_model(load)
    return load_runner(load, planned.source, planned.plan)[0]


def load_adapter(
    runner: Runner, model: Path, name: Path, cache_dir: Path, **settings: Any
) -> object:
    load = describe_load(model, cache_dir, lora=str(name), **settings)
    adapter = plan_model(load).adapter
    assert adapter
    return runner.load_adapter(adapter)
