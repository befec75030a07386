"""Handles on workers that have no process, for tests of dispatch and routing."""

import itertools

from briskgate.pool.process import WorkerProcess
from briskgate.pool.routing import Router
from briskgate.protocol import Generate, ModelFacts, Sampling

BLOCK = 16
_ids = itertools.count()


class IdleWorker(WorkerProcess):
    def __init__(self):
        super().__init__()
        self.state = "ready"
        self.sent = []

    def _send(self, message):
        self.sent.append(message)


def router(kv_blocks=64, max_batch=4):
    words = dict.fromkeys(
        ("fingerprint", "runner", "device", "kernels", "dtype", "quantization"), ""
    )
    sizes = dict.fromkeys(("threads", "weight_bytes", "vocab_size", "context", "kv_bytes"), 0)
    facts = ModelFacts(**words, **sizes, weight_types={}, block_tokens=BLOCK, kv_blocks=kv_blocks)
    return Router(facts, step_tokens=256, max_batch=max_batch)


def sequence(prompt=(1,), scope="shop", **fields):
    usual = {"max_tokens": 9, "end_tokens": [], "seed": 0, "sampling": Sampling()}
    return Generate(id=next(_ids), prompt=list(prompt), scope=scope, **usual, **fields)
