"""Packed weights and compiled kernels on disk."""

import errno
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numba
import numpy as np
import psutil
import pytest

from briskgate.errors import StartupError
from briskgate.runners.checkpoint import file_digest
from briskgate.runners.cpu import compiler, preparation
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.weight_file import open_weights
from briskgate.runners.origins import Origin
from tests.support.cache_dir import compile_kernels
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
    def interrupted(_):
        yield ARRAYS[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_weights(tmp_path, "x", Origin([]), interrupted)
    assert {path.suffix for path in (tmp_path / "weights").iterdir()} <= {".lock"}


def test_a_file_cut_short_or_with_any_byte_changed_is_packed_again(tmp_path, caplog):
    first = open_weights(tmp_path, "x", Origin([]), lambda _: iter(ARRAYS)).digest
    (path,) = tmp_path.rglob("*.packed")
    sound = path.read_bytes()
    cuts = [sound[:kept] for kept in (0, 5, 70, -1)]
    flips = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for count, damaged in enumerate(cuts + flips[::3], 1):
        path.write_bytes(damaged)
        weights, digest = open_weights(tmp_path, "x", Origin([]), lambda _: iter(ARRAYS))
        assert all(np.array_equal(weights[name], array) for name, array in ARRAYS)
        assert (digest, caplog.text.count("is damaged")) == (first, count)


def test_a_damaged_note_of_a_digest_is_made_again(tmp_path, caplog):
    (file := tmp_path / "model.safetensors").write_bytes(b"weights")
    sound = file_digest(file, tmp_path)
    (note,) = tmp_path.rglob("*.sha256")
    for damaged in (b"0" * 64 + note.read_bytes()[64:], b"\xff" * 97):
        note.write_bytes(damaged)
        assert file_digest(file, tmp_path) == sound
    assert caplog.text.count("is damaged") == 2


@pytest.fixture
def read_only(tmp_path, monkeypatch):
    """Makes a folder refuse new files. Modes would not stop a test that runs as root."""
    (spare := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spare))
    make_file = tempfile.TemporaryFile

    def forbid(folder):
        def refuse(dir):
            if Path(dir).is_relative_to(folder):
                raise OSError(errno.EROFS, "Read-only file system")
            return make_file(dir=dir)

        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)

    return forbid


def test_a_read_only_cache_is_used_for_what_it_has(tmp_path, own_cache_dir, read_only, caplog):
    first = load_runner(write_model(tmp_path / "known"), own_cache_dir)
    read_only(own_cache_dir)
    files = sorted(own_cache_dir.rglob("*"))
    assert load_runner(tmp_path / "known", own_cache_dir).facts == first.facts
    assert "not writable" not in caplog.text

    new = load_runner(write_model(tmp_path / "new", seed=77), own_cache_dir)
    assert load_runner(tmp_path / "new", own_cache_dir).facts == new.facts
    assert caplog.text.count("not writable") == 1
    assert sorted(own_cache_dir.rglob("*")) == files
    assert len(list((tmp_path / "tmp").rglob("*.packed"))) == 1


def test_a_stand_in_folder_that_others_can_write_to_is_refused(tmp_path, read_only):
    read_only(tmp_path / "cache")
    (shared := tmp_path / "tmp" / f"briskgate-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    with pytest.raises(PermissionError, match="others can write"):
        open_weights(tmp_path / "cache", "x", Origin([]), lambda _: iter(ARRAYS))


def test_kernels_are_loaded_not_compiled_the_second_time(cache_dir, tmp_path, monkeypatch):
    compile_kernels(cache_dir)
    monkeypatch.setattr(numba, "njit", lambda *_, **__: pytest.fail("compiled again"))
    assert np.std(all_logits(load_runner(write_model(tmp_path), cache_dir), [5])) > 0


@pytest.mark.slow
def test_products_that_were_compiled_apart_share_no_symbol(tmp_path):
    """Or a process that loads both would multiply one form of weights as if it were the other."""
    script = "import sys, pathlib; from briskgate.runners.cpu import compiler as c; "
    script += "c.load_matmul(pathlib.Path(sys.argv[1]), getattr(c, sys.argv[2]))"
    for layout in ("PAIRS", "QUADS"):
        subprocess.run([sys.executable, "-c", script, tmp_path, layout], check=True)
    first, second = (
        set(re.findall(rb"\0(_ZN9briskgate\w*locals\w*)(?=\0)", file.read_bytes()))
        for file in tmp_path.rglob(compiler.CODE_FILE)
    )
    assert any(b"multiply_tile" in symbol for symbol in first)
    assert not first & second


def do_nothing(stages_at, count, pass_at, scratch_at, to_the_end):
    pass


def test_damaged_kernels_are_compiled_again(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(compiler, "execute", do_nothing)  # which compiles a hundred times as fast
    monkeypatch.setattr(compiler.subprocess, "Popen", lambda *_, **__: nullcontext())
    compiler.load_kernels(tmp_path)
    (file,) = tmp_path.rglob(compiler.CODE_FILE)
    with file.open("r+b") as code:  # within the machine code, where unpickling sees nothing
        code.seek(file.stat().st_size // 8)
        code.write(b"\xcc" * 64)
    compiler.load_kernels(tmp_path)(0, 0, 0, 0, False)
    assert caplog.text.count("is damaged") == 1
    assert b"\xcc" * 64 not in file.read_bytes()


def test_an_edit_to_any_helper_changes_the_kernel_version(tmp_path, monkeypatch):
    versions = {compiler.kernel_version()}
    copy = shutil.copytree(Path(jit.__file__).parent, tmp_path / "kernels")
    monkeypatch.setattr(jit, "__file__", str(copy / "jit.py"))
    assert compiler.kernel_version() in versions
    sources = list(copy.glob("*.py"))
    for source in sources:
        source.write_text(source.read_text() + "EDITED = 1\n")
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
