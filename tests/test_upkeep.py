"""check, pull and clean."""

import json
import shutil

import pytest
import transformers

from tests.support import tiny_models
from tests.support.cache_dir import compile_kernels


def test_check_reports_each_part_and_fails_if_any_does(
    briskgate, fake, redis_server, tmp_path, capsys, monkeypatch
):
    upstream = fake()
    tiny_models.write_model(tmp_path / "tiny")
    models = ["./tiny", {"model": "remote", "upstreams": [upstream.url]}]
    (tmp_path / "c.yaml").write_text(json.dumps({"models": models, "redis_url": redis_server.url}))
    printed = briskgate("check", "--config", "c.yaml", "--kv-cache-mb", 100).out
    assert "./tiny: to generate, on cpu with the CPU kernels as 8bit" in printed
    assert "needs up to 100 MB" in printed
    assert ("FAIL" in printed, len(upstream.requests)) == (False, 1)

    upstream.rule = lambda _: (401, {}, {"error": {"message": "Wrong key"}})
    redis_server.stop()
    monkeypatch.setenv("BRISKGATE_API_KEYS", "secret")
    with pytest.raises(SystemExit, match="4 of the checks failed"):
        briskgate("check", "--config", "c.yaml", "--memory-budget-mb", 10)
    printed = capsys.readouterr().out
    for cause in ("mean BRISKGATE_API_KEY?", "history: Redis", "--memory-budget-mb", "status 401"):
        assert cause in printed


def test_check_fails_for_a_model_that_nothing_can_load(briskgate, tmp_path, capsys):
    transformers.SmolVLMConfig().save_pretrained(tiny_models.write_model(tmp_path / "vision"))
    with pytest.raises(SystemExit, match="1 of the checks failed"):
        briskgate("check", "--model", "./vision")
    assert "FAIL  ./vision: The smolvlm architecture" in capsys.readouterr().out


def test_a_pulled_model_starts_with_no_work_and_clean_removes_only_the_stale(
    briskgate, serve, cache_dir, tmp_path
):
    cache = tmp_path / "cache"
    compile_kernels(cache_dir)
    shutil.copytree(cache_dir / "kernels", cache / "kernels")  # which spares compiling them again
    for seed, name in enumerate(("kept", "gone")):
        tiny_models.write_model(tmp_path / name, seed=seed)
    remote = {"model": "remote", "upstreams": [{"url": "${URL}", "api_key_env": "UNSET"}]}
    models = ["./kept", {"model": "./gone", "lazy": True}, remote]
    (tmp_path / "c.yaml").write_text(json.dumps({"models": models, "api_key": "${UNSET}"}))
    own = ("--cache-dir", cache)
    assert briskgate("pull", "--config", "c.yaml", *own).out.count("is ready") == 2

    shutil.rmtree(tmp_path / "gone")
    others = [cache / "weights" / name for name in (f"{'0' * 32}-1.packed", "notes.txt")]
    for other in others:
        other.write_text("of another version, and of the user")
    assert briskgate("clean", "--dry-run", *own).out.count("Would remove") >= 3
    assert len(list(cache.glob("weights/*.packed"))) == 3
    assert "gone/model.safetensors is gone" in briskgate("clean", *own).out
    assert len(list(cache.glob("weights/*.packed"))) == 1
    assert [each.exists() for each in others] == [False, True]

    log = serve("--model", tmp_path / "kept", *own).log
    assert [work for work in ("Packing", "Compiling", "Fingerprinting") if work in log] == []
    briskgate("clean", "--unused-days", 0, *own)
    assert list(cache.glob("weights/*.packed")) == []
