"""What the fork server does once, so that no gateway or worker that it forks need do it again."""

import gc
import importlib
import os

MODULES = (
    "briskgate.cli",
    "briskgate.gateway.assembly",
    "briskgate.api.server",
    "briskgate.worker.process",
    "briskgate.runners.cpu.runner",
    "tests.support.forked",
    "uvloop",
)

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as a gateway sets it for its workers
gc.disable()
for name in MODULES:
    importlib.import_module(name)
importlib.import_module("briskgate.api.app").body_schemas()
gc.freeze()  # or a collection would copy every page that a fork shares with this process
gc.enable()
