"""Which worker gets a prompt, and how long it is forecast to wait."""

import pytest

from briskgate.pool.in_flight import InFlight
from briskgate.protocol import Counters
from tests.support.idle_workers import BLOCK, IdleWorker, router, sequence

LONG = range(10 * BLOCK)


def send(router, workers, request, *, stays=False):
    route = router.choose(workers, request)
    router.record(route, in_flight := InFlight(request, None))
    if stays:
        route.worker.submit(request, in_flight)
    return route


def test_a_chat_returns_to_the_worker_that_has_its_start_but_only_within_its_tenant():
    routes = router()
    workers = [IdleWorker(), IdleWorker()]
    send(routes, workers[1:], sequence(LONG))
    again = routes.choose(workers, sequence([*LONG, 1, 2, 3]))
    assert (again.worker, again.uncached_tokens) == (workers[1], 3)
    assert routes.choose(workers, sequence(LONG, scope="bank")).uncached_tokens == len(LONG)


def test_a_prompt_avoids_the_worker_with_more_to_read():
    routes = router()
    workers = [IdleWorker(), IdleWorker()]
    send(routes, workers[:1], sequence(LONG), stays=True)
    send(routes, workers[1:], sequence([7]), stays=True)
    assert routes.choose(workers, sequence([8])).worker is workers[1]


def test_a_full_cache_forgets_the_end_of_the_oldest_prompt_first():
    routes = router(kv_blocks=12)
    workers = [IdleWorker()]
    send(routes, workers, sequence(LONG))
    send(routes, workers, sequence([9] * 5 * BLOCK))
    assert routes.choose(workers, sequence(LONG)).uncached_tokens == 3 * BLOCK


def test_the_forecast_counts_prompts_ahead_and_the_wait_for_a_place():
    routes = router(max_batch=1)
    worker = IdleWorker()
    worker.counters = Counters(seconds_per_step=0.01, seconds_per_token=0.001)
    worker.reply_tokens = 20
    assert send(routes, [worker], sequence([1] * 100), stays=True).seconds == pytest.approx(0.11)
    # The step under way and a reply of 20; then both prompts, and a token of the other stream.
    assert routes.choose([worker], sequence([2] * 50)).seconds == pytest.approx(0.21 + 0.151)
