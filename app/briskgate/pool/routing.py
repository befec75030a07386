"""Picks the worker for a prompt."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile
from weakref import WeakKeyDictionary

from briskgate.pool.process import WorkerProcess
from briskgate.protocol import Generate

SEQUENCE_COST = 64  # in prompt tokens: what sharing a worker with one more sequence is worth


class Router:
    """Keeps a chat with the worker that has its history, until that worker is the much busier."""

    def __init__(self, block_tokens: int, kv_blocks: int) -> None:
        self._block_tokens, self._kv_blocks = block_tokens, kv_blocks
        # The prefixes last sent to each worker: a guess at its KV cache, good enough to route by.
        self._sent: WeakKeyDictionary[WorkerProcess, OrderedDict[int, None]] = WeakKeyDictionary()

    def choose(self, workers: Sequence[WorkerProcess], request: Generate) -> WorkerProcess:
        size, prompt = self._block_tokens, request.prompt
        blocks = (hash(tuple(prompt[i : i + size])) for i in range(0, len(prompt) - size + 1, size))
        chain = accumulate(blocks, lambda *pair: hash(pair), initial=hash(request.scope))
        prefixes = list(chain)[1 + request.public_tokens // size :]  # every worker has the rest

        def cost(worker: WorkerProcess) -> int:
            sent = self._sent.setdefault(worker, OrderedDict())
            known = sum(1 for _ in takewhile(sent.__contains__, prefixes))
            return worker.load * SEQUENCE_COST - known * size

        worker = min(workers, key=cost)
        sent = self._sent[worker]
        for prefix in reversed(prefixes):
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > self._kv_blocks:
            sent.popitem(last=False)
        return worker
