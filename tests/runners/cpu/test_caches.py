"""Packed weights and compiled kernels on disk."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from briskgate.errors import StartupError
from briskgate.runners.cpu import compiler, preparation
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.weight_file import open_weights
from tests.support.tiny_models import all_logits, load_runner, write_model

ARRAYS = [("a", np.arange(5, dtype=np.float32)), ("b", np.ones((2, 3), np.float32))]


def test_a_second_start_maps_the_packed_file_and_packs_nothing(tmp_path, cache_dir, monkeypatch):
    first = load_runner(write_model(tmp_path / "model"), cache_dir)
    monkeypatch.setattr(preparation, "Packer", lambda *_: pytest.fail("packed again"))
    second = load_runner(shutil.copytree(tmp_path / "model", tmp_path / "copy"), cache_dir)
    assert second.facts == first.facts
    assert not any(
        array.flags.writeable or array.flags.owndata for array in second.weights.values()
    )
    if psutil.LINUX:
        assert any(m.path.endswith(".packed") for m in psutil.Process().memory_maps())


def test_other_weights_in_the_same_folder_are_noticed(tmp_path, cache_dir):
    before = load_runner(write_model(tmp_path, seed=1), cache_dir)
    after = load_runner(write_model(tmp_path, seed=2), cache_dir)
    assert before.facts.fingerprint != after.facts.fingerprint
    assert not np.allclose(all_logits(before, [5]), all_logits(after, [5]))


def test_an_interrupted_write_leaves_no_file(tmp_path):
    def interrupted():
        yield ARRAYS[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_weights(tmp_path / "x.packed", interrupted)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


@pytest.mark.parametrize("kept", [0, 5, 70, -1])
def test_a_file_cut_short_is_packed_again(tmp_path, caplog, kept):
    path = tmp_path / "x.packed"
    open_weights(path, lambda: iter(ARRAYS))
    path.write_bytes(path.read_bytes()[:kept])
    weights = open_weights(path, lambda: iter(ARRAYS)).arrays
    assert all(np.array_equal(weights[name], array) for name, array in ARRAYS)
    assert "damaged" in caplog.text


def test_kernels_are_loaded_not_compiled_the_second_time(cache_dir):
    compiler.load_kernels(cache_dir)
    stats = compiler.load_kernels(cache_dir).stats
    assert (stats.cache_hits.total(), stats.cache_misses.total()) == (1, 0)


def test_damaged_kernels_are_compiled_again(cache_dir, tmp_path, caplog):
    compiler.load_kernels(cache_dir)
    for file in shutil.copytree(cache_dir / "kernels", tmp_path / "kernels").rglob("*.nbc"):
        file.write_bytes(b"")
    assert compiler.load_kernels(tmp_path).stats.cache_misses.total() == 1
    assert "damaged" in caplog.text


def test_an_edit_to_any_helper_changes_the_kernel_version(tmp_path, monkeypatch):
    versions = {compiler.kernel_version()}
    copy = shutil.copytree(Path(jit.__file__).parent, tmp_path / "kernels")
    monkeypatch.setattr(jit, "__file__", str(copy / "jit.py"))
    assert compiler.kernel_version() in versions
    sources = list(copy.glob("*.py"))
    for source in sources:
        source.write_text(source.read_text() + "\n")
        versions.add(compiler.kernel_version())
    assert len(versions) == len(sources) + 1


def test_the_context_fits_the_kv_budget(tmp_path, cache_dir, caplog):
    write_model(tmp_path)
    assert load_runner(tmp_path, cache_dir, max_context=40).facts.context == 40
    assert load_runner(tmp_path, cache_dir, kv_bytes=30_000).facts.context == 48
    assert "context is cut to 48 tokens" in caplog.text
    with pytest.raises(StartupError, match="a context of 100 needs --kv-cache-mb 1"):
        load_runner(tmp_path, cache_dir, kv_bytes=30_000, max_context=100)
    with pytest.raises(StartupError, match="this model has 256 positions"):
        load_runner(tmp_path, cache_dir, max_context=257)
