"""Admission, and what happens to sequences when a worker crashes."""

import pytest

from briskgate.errors import InvalidRequestError, OverloadedError, UnavailableError
from briskgate.pool.dispatch import Dispatcher
from briskgate.protocol import Cancel, Token
from tests.support.idle_workers import IdleWorker, router, sequence


class Listener:
    def __init__(self):
        self.errors = []

    def on_token(self, token):
        pass

    def on_failure(self, error):
        self.errors.append(error.code)


@pytest.fixture
def workers():
    return [IdleWorker()]


@pytest.fixture
def dispatcher(workers):
    return Dispatcher("main", workers, router(), capacity=4)


def submit(dispatcher, **fields):
    request = sequence(**fields)
    listener = Listener()
    dispatcher.submit(request, listener)
    return request.id, listener


def give_token(worker, id_):
    worker.in_flight[id_].on_token(Token(id_, 5, None, 0, 0, last=False, is_closing=False))


def crash_and_replace(dispatcher, workers):
    dispatcher.retry(workers[0].abandon())
    workers[0] = IdleWorker()
    dispatcher.resume()


def test_a_full_queue_refuses_its_filler_but_not_another_tenant(dispatcher):
    for _ in range(4):
        submit(dispatcher)
    with pytest.raises(OverloadedError):
        dispatcher.check_room("shop", 1, may_wait=True)
    dispatcher.check_room("bank", 1, may_wait=True)
    with pytest.raises(InvalidRequestError, match="5 choices"):
        dispatcher.check_room("bank", 5, may_wait=True)


def test_only_a_request_that_may_wait_is_taken_while_the_worker_is_replaced(dispatcher, workers):
    workers[0].abandon()
    dispatcher.check_room("shop", 1, may_wait=True)
    with pytest.raises(UnavailableError):
        dispatcher.check_room("shop", 1, may_wait=False)


def test_a_cancelled_sequence_is_withdrawn_once_wherever_it_is(dispatcher, workers):
    running, _ = submit(dispatcher)
    dispatcher.cancel(running)
    dispatcher.cancel(running)
    assert workers[0].sent[1:] == [Cancel(running)]
    workers[0].abandon()
    paused, _ = submit(dispatcher)
    dispatcher.cancel(paused)
    assert dispatcher.paused == {}


def test_a_sequence_goes_on_from_its_last_token(dispatcher, workers):
    id_, _ = submit(dispatcher, start_by=1.0)
    give_token(workers[0], id_)
    crash_and_replace(dispatcher, workers)
    (resent,) = workers[0].sent
    assert (resent.id, resent.resumed, resent.start_by) == (id_, [5], None)


def test_the_sequence_that_crashes_workers_fails_and_its_neighbour_does_not(dispatcher, workers):
    poison, poisons_listener = submit(dispatcher)
    neighbour, neighbours_listener = submit(dispatcher)
    while poison in workers[0].in_flight:
        crash_and_replace(dispatcher, workers)
    assert (poisons_listener.errors, neighbours_listener.errors) == (["worker_died"], [])
    assert list(workers[0].in_flight) == [neighbour]


def test_paused_sequences_fail_when_no_replacement_can_load(dispatcher, workers):
    _, listener = submit(dispatcher)
    dispatcher.is_recovering = False
    dispatcher.retry(workers[0].abandon())
    assert listener.errors == ["no_worker"]
