"""Fixtures apart from conftest.py, so that the kernels' tests can run with few packages."""

import os

import pytest


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """All of pytest's processes share it, so that a run compiles once, and packs a model once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture
def own_cache_dir(cache_dir, tmp_path_factory):
    """For a test that looks at what is made. It has only the kernels."""
    folder = tmp_path_factory.mktemp("own-cache")
    (folder / "kernels").symlink_to(cache_dir / "kernels")
    return folder


def compile_kernels(cache_dir):
    """All that a model needs at 8bit."""
    from briskgate.runners.cpu import compiler  # which takes seconds, for Numba
    from briskgate.runners.cpu.kernels.groups import PAIRS, QUADS

    compiler.load_kernels(cache_dir)
    for layout in (PAIRS, QUADS):
        compiler.load_matmul(cache_dir, layout)
