"""Drives a Worker by hand."""

import itertools

from benchmarks.local import DEFAULTS
from briskgate.protocol import Generate, Load
from briskgate.worker.background import Background
from briskgate.worker.worker import Worker


def new_worker(runner, step_tokens, max_batch, grammars=None, draft_runner=None, **settings):
    sizes = DEFAULTS | {"step_tokens": step_tokens, "max_batch": max_batch}
    return Worker(
        runner,
        Load(model="", cache_dir="", **sizes, **settings),
        grammars,
        Background(wake=lambda: None),
        draft_runner,
    )


def generate(worker, *arrivals, on_frame=lambda _: None):
    """Run (step, job) pairs. Returns each one's (token, logprobs) list and its cached tokens."""
    replies, cached = [[] for _ in arrivals], {}
    for step in itertools.count():
        for id_, (at, fields) in enumerate(arrivals):
            if at == step:
                worker.start(Generate(id=id_, **{"end_tokens": []} | fields))
        frame = worker.step()
        assert not frame.failures
        on_frame(frame)
        for token in frame.tokens:
            replies[token.id].append((token.token, token.logprobs))
            cached[token.id] = token.cached_tokens
        if len(cached) == len(arrivals) and worker.is_idle:
            return replies, [cached[id_] for id_ in range(len(arrivals))]
    raise AssertionError
