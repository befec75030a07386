"""What the fork server does once, so that no gateway or worker that it forks need do it again."""

import gc
import importlib
import os

from tests.support.patience import lengthen_limits

# Not huggingface_hub, which reads its variables when it is imported, and tests set those.
MODULES = (
    "briskgate.api.processes.parent",
    "briskgate.api.server",
    "briskgate.cli",
    "briskgate.gateway.assembly",
    "briskgate.gateway.models.remote.backend",
    "briskgate.runners.cpu.bert.loading",
    "briskgate.runners.cpu.runner",
    "briskgate.store.redis.archive",
    "briskgate.store.redis.cache",
    "briskgate.worker.context_cache",
    "briskgate.worker.process",
    "httpx",
    "ml_dtypes",
    "tests.support.forked",
    "tqdm",
    "uvloop",
)

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as a gateway sets it for its workers
gc.disable()
for name in MODULES:
    importlib.import_module(name)
importlib.import_module("briskgate.api.app").body_schemas()
lengthen_limits()
gc.freeze()  # or a collection would copy every page that a fork shares with this process
gc.enable()
