"""The real model that the tests run: the default one, or a stand-in if the Hub does not have it."""

import functools

import pytest

from briskgate.errors import StartupError
from briskgate.runners.download import find_model
from briskgate.settings.schema import DEFAULT_MODEL

STAND_IN = "distilbert/distilgpt2"


@functools.cache
def real_model():
    try:
        find_model(DEFAULT_MODEL)
    except StartupError:
        find_model(STAND_IN)  # if this fails too, the fault is not one model's, and tests must fail
        return STAND_IN
    return DEFAULT_MODEL


def require_default_model():
    """For a test that needs what the default model knows, its size, or its chat template."""
    if real_model() != DEFAULT_MODEL:
        pytest.skip(f"{DEFAULT_MODEL} cannot be downloaded, and {STAND_IN} will not do")
    return DEFAULT_MODEL
