"""Foresees when each worker would give a prompt its first token, and picks one."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from briskgate.pool.in_flight import Flight
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import Generate, ModelFacts

SEQUENCE_COST = 32  # in prompt tokens: what sharing a worker with one more stream is worth


class Route(NamedTuple):
    worker: WorkerProcess
    prefixes: list[int]
    unread: int
    seconds: float  # to the first token


class Router:
    def __init__(self, facts: ModelFacts, step_tokens: int, max_batch: int) -> None:
        self._size, self._kv_blocks = facts.block_tokens, facts.kv_blocks if facts.batching else 0
        self._step_tokens, self._max_batch = step_tokens, max_batch
        # The prefixes last sent to each worker: a guess at its KV cache, good enough to route by.
        self._sent: WeakKeyDictionary[WorkerProcess, OrderedDict[int, None]] = WeakKeyDictionary()

    def choose(self, workers: Sequence[WorkerProcess], request: Generate) -> Route:
        prefixes, public = self._prefixes(request), request.public_tokens // self._size
        known = {worker: self._known(worker, prefixes, public) for worker in workers}
        most = max(known.values())
        sharers = sum(
            flight.prefixes[most - 1 : most] == prefixes[most - 1 : most]
            for worker in (workers if most and workers[1:] else ())
            for flight in worker.flights.values()
        )

        def cost(worker: WorkerProcess) -> float:
            # Computing a popular prefix again is a cost shared by all who will then find it there.
            # Charged in full, it would keep everyone behind one system prompt on one worker.
            lacking = (most - known[worker]) * self._size / (1 + sharers)
            return lacking + self._tokens_ahead(worker) + SEQUENCE_COST * worker.load

        worker = min(workers, key=cost)
        unread = max(1, len(request.prompt) + len(request.resumed) - known[worker] * self._size)
        return Route(worker, prefixes, unread, self._seconds(worker, unread))

    def record(self, route: Route, flight: Flight) -> None:
        flight.prefixes, flight.unread = route.prefixes, route.unread
        sent = self._sent[route.worker]
        for prefix in reversed(route.prefixes):
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > self._kv_blocks:
            sent.popitem(last=False)

    def _prefixes(self, request: Generate) -> list[int]:
        size, prompt = self._size, request.prompt
        blocks = (hash(tuple(prompt[i : i + size])) for i in range(0, len(prompt) - size + 1, size))
        return list(accumulate(blocks, lambda *pair: hash(pair), initial=hash(request.scope)))[1:]

    def _known(self, worker: WorkerProcess, prefixes: list[int], public: int) -> int:
        """In blocks. Every worker has the public ones."""
        sent = self._sent.setdefault(worker, OrderedDict())
        return public + sum(1 for _ in takewhile(sent.__contains__, prefixes[public:]))

    def _tokens_ahead(self, worker: WorkerProcess) -> float:
        """Queued prompts, and with a full batch the reply tokens that must pass to free a place."""
        prompts = sum(each.unread for each in worker.flights.values() if not each.request.is_spare)
        return prompts + max(0, worker.load - self._max_batch + 1) * worker.reply_tokens

    def _seconds(self, worker: WorkerProcess, unread: int) -> float:
        counters, streams = worker.counters, min(worker.load, self._max_batch)
        places = max(0, worker.load - self._max_batch + 1)
        endings = places * worker.reply_tokens / self._max_batch * counters.seconds_per_step
        prompts = unread + self._tokens_ahead(worker) - places * worker.reply_tokens
        steps = math.ceil(prompts / max(self._step_tokens - streams, 1))
        reading = (prompts + steps * streams) * counters.seconds_per_token
        return counters.seconds_per_step + endings + reading  # first, the step under way
