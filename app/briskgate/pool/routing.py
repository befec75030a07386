"""Forecasts when each worker would give a prompt its first token, and picks one."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from briskgate.engine.forecast import Backlog
from briskgate.pool.in_flight import InFlight
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import Generate, ModelFacts

SEQUENCE_COST = 32  # in prompt tokens: what sharing a worker with one more stream is worth


class Route(NamedTuple):
    worker: WorkerProcess
    prefixes: list[int]
    uncached_tokens: int
    seconds: float  # to the first token


class _Prompt(NamedTuple):
    """What has been worked out for a prompt, for the other choices of its request."""

    tokens: list[int]
    scope: str
    prefixes: list[int]
    known: dict[WorkerProcess, int]
    sent_to: set[WorkerProcess]


class Router:
    def __init__(self, facts: ModelFacts, step_tokens: int, max_batch: int) -> None:
        self._size = facts.block_tokens
        self._kv_blocks = facts.kv_blocks if facts.batching else 0
        self._step_tokens = step_tokens
        self._max_batch = max_batch
        # The prefixes last sent to each worker: a guess at its KV cache, good enough to route by.
        self._sent: WeakKeyDictionary[WorkerProcess, OrderedDict[int, None]] = WeakKeyDictionary()
        self._last = _Prompt([], "", [], {}, set())

    def choose(self, workers: Sequence[WorkerProcess], request: Generate) -> Route:
        if request.prompt is not self._last.tokens or request.scope != self._last.scope:
            self._last = _Prompt(request.prompt, request.scope, self._prefixes(request), {}, set())
        _, _, prefixes, known, _ = self._last
        for worker in set(workers) - known.keys():
            known[worker] = self._known(worker, prefixes, request.public_tokens // self._size)
        most = max(known[worker] for worker in workers)
        sharers = sum(
            sequence.prefixes[most - 1 : most] == prefixes[most - 1 : most]
            for worker in (workers if most and workers[1:] else ())
            for sequence in worker.in_flight.values()
        )

        def cost(worker: WorkerProcess) -> float:
            # Computing a popular prefix again is a cost shared by all who will then find it there.
            # Charged in full, it would keep everyone behind one system prompt on one worker.
            lacking = (most - known[worker]) * self._size / (1 + sharers)
            ahead = self._prompts_ahead(worker) + self._replies_ahead(worker)
            return lacking + ahead + SEQUENCE_COST * worker.load

        worker = min(workers, key=cost)
        uncached = max(1, len(request.prompt) + len(request.resumed) - known[worker] * self._size)
        pace = worker.counters
        backlog = self._backlog(worker, uncached)
        seconds = backlog.seconds(pace.seconds_per_step, pace.seconds_per_token)
        return Route(worker, prefixes, uncached, seconds)

    def record(self, route: Route, sequence: InFlight) -> None:
        """The route must be the last that was chosen."""
        sequence.prefixes = route.prefixes
        sequence.uncached_tokens = route.uncached_tokens
        if not self._kv_blocks or route.worker in self._last.sent_to:
            return
        self._last.sent_to.add(route.worker)
        self._last.known[route.worker] = len(route.prefixes)
        sent = self._sent.setdefault(route.worker, OrderedDict())  # LRUCache is ten times slower
        for prefix in reversed(route.prefixes):  # so that a prompt's end is forgotten first
            sent[prefix] = None
            sent.move_to_end(prefix)
        for _ in range(len(sent) - self._kv_blocks):
            sent.popitem(last=False)

    def _prefixes(self, request: Generate) -> list[int]:
        blocks = zip(*[iter(request.prompt)] * self._size, strict=False)  # the full ones
        return list(accumulate(blocks, lambda *pair: hash(pair), initial=hash(request.scope)))[1:]

    def _known(self, worker: WorkerProcess, prefixes: list[int], public: int) -> int:
        """How many of the prompt's blocks it should have. Every worker has the public ones."""
        sent = self._sent.get(worker, ())
        return public + sum(1 for _ in takewhile(sent.__contains__, prefixes[public:]))

    def _prompts_ahead(self, worker: WorkerProcess) -> int:
        """The tokens of the prompts that it has yet to compute."""
        sequences = worker.in_flight.values()
        return sum(each.uncached_tokens for each in sequences if not each.request.is_spare)

    def _replies_ahead(self, worker: WorkerProcess) -> float:
        """The reply tokens that must pass before its batch has a free place."""
        return max(0, worker.load - self._max_batch + 1) * worker.reply_tokens

    def _backlog(self, worker: WorkerProcess, uncached: int) -> Backlog:
        streams = min(worker.load, self._max_batch)
        reply_tokens = self._replies_ahead(worker)
        prompt_tokens = uncached + self._prompts_ahead(worker)
        prompt_steps = math.ceil(prompt_tokens / max(self._step_tokens - streams, 1))
        return Backlog(
            steps=1 + reply_tokens / self._max_batch,  # the first is the step under way
            tokens=prompt_tokens + prompt_steps * streams,  # each stream has a token in each step
        )
