"""A fixture apart from conftest.py, so that the kernels' tests can run with few packages."""

import pytest


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """Shared, so that the kernels are compiled once a run."""
    return tmp_path_factory.mktemp("cache")
