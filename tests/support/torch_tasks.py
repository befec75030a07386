"""Runs the one-off tasks of `runners/torch/tasks.py` in a process that already has torch."""

import io
import runpy
import subprocess
import warnings
from contextlib import redirect_stdout
from unittest import mock


def run_here(command, **_):
    """In place of `subprocess.run`. A server's workers still start the real subprocess."""
    module, *arguments = command[command.index("-m") + 1 :]
    with (
        mock.patch("sys.argv", [module, *arguments]),
        redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(action="ignore"),
    ):
        runpy.run_module(module, run_name="__main__")
    return subprocess.CompletedProcess(command, 0, printed.getvalue())
