"""Runs one of the tasks of torch/tasks.py in a process of its own, which takes torch's memory and
any CUDA contexts with it when it ends."""

import json
import subprocess
import sys
from typing import Any

from briskgate.errors import StartupError


def run_task(name: str, **arguments: object) -> Any:
    command = [
        sys.executable,
        "-P",
        "-m",
        "briskgate.runners.torch.tasks",
        name,
        json.dumps(arguments),
    ]
    finished = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False
    )
    if finished.returncode:
        raise StartupError(f"The process for {name} ended with status {finished.returncode}.")
    answer = json.loads(finished.stdout.splitlines()[-1])
    if "error" in answer:
        raise StartupError(answer["error"])
    return answer["result"]
