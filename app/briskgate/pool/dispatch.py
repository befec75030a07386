"""Admits sequences, gives them to workers, and moves them when a worker dies."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from briskgate.errors import (
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from briskgate.pool.in_flight import Flight, Listener
from briskgate.pool.process import WorkerProcess
from briskgate.pool.routing import Router
from briskgate.pool.shares import is_owed_a_share
from briskgate.protocol import Generate

MAX_STRIKES = 2
MAX_DEATHS = 8
SOLITUDE_SECONDS = 45  # the longest that a suspect waits for a worker of its own
GROUNDED_SECONDS = 60  # the longest wait for a worker
TARGET_SHARE = 0.8  # of the latency target, leaving the rest for the forecast's errors


class Dispatcher:
    """A sequence whose worker died is on trial until it gives a token. Each worker has one on
    trial at a time. If that worker dies too, the sequence is a suspect, and is tried again with a
    worker to itself, so that the blame never falls on a bystander."""

    def __init__(
        self, name: str, workers: list[WorkerProcess], router: Router, capacity: int
    ) -> None:
        self._name, self._workers, self._router, self._capacity = name, workers, router, capacity
        self.grounded: dict[int, Flight] = {}  # those with no worker, oldest first
        self.is_recovering = True  # false while replacements fail to load

    @property
    def ready_workers(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.state == "ready"]

    def check_room(self, scope: str, sequences: int, *, may_wait: bool) -> None:
        """Raise unless so many can be submitted. `may_wait` is for a worker being replaced."""
        if not (self.ready_workers or (may_wait and self.is_recovering)):
            raise self._no_worker()
        if sequences > self._capacity:
            raise InvalidRequestError(
                f"This call asks for {sequences} choices, and the server takes {self._capacity}.",
                param="n",
            )
        total = len(self.grounded) + sum(worker.load for worker in self._workers) + sequences
        if total <= self._capacity:
            return
        if not is_owed_a_share(self._holders(), scope, sequences, self._capacity):
            raise OverloadedError(f"The queue for {self._name} is full.", code="queue_full")

    def check_latency(self, request: Generate, target: float) -> None:
        """An idle worker refuses nothing: waiting would not make that prompt any faster."""
        if workers := self.ready_workers:
            route = self._router.choose(workers, request)
            if route.worker.load and route.seconds > target * TARGET_SHARE:
                raise OverloadedError(
                    f"{self._name} is too busy to start within {target * 1e3:g} ms.",
                    code="latency_target",
                )

    def submit(self, request: Generate, listener: Listener) -> Callable[[], None]:
        """Returns what cancels it."""
        flight = Flight(request, listener)
        if workers := self._willing_workers(flight):
            self._launch(flight, workers)
        else:
            self.grounded[request.id] = flight
        return partial(self._cancel, request.id)

    def rescue(self, flights: list[Flight]) -> None:
        """Those of a worker that has died."""
        for flight in flights:
            flight.note_death()
            self.grounded[flight.request.id] = flight
        self.relaunch()

    def relaunch(self) -> None:
        """To be called whenever a worker has come, gone or answered, and now and then."""
        for id_, flight in sorted(self.grounded.items(), key=lambda item: -item[1].strikes):
            if id_ not in self.grounded:  # it failed with another choice of its request
                continue
            if error := self._verdict(flight):
                self.grounded.pop(id_).listener.on_failure(error)
            elif workers := self._willing_workers(flight):
                self._launch(self.grounded.pop(id_), workers)

    def _launch(self, flight: Flight, workers: list[WorkerProcess]) -> None:
        route = self._router.choose(workers, remainder := flight.remainder())
        self._router.record(route, flight)
        route.worker.submit(remainder, flight)

    def _cancel(self, id_: int) -> None:
        self.grounded.pop(id_, None)
        for worker in self._workers:
            worker.cancel(id_)

    def _willing_workers(self, flight: Flight) -> list[WorkerProcess]:
        workers = [w for w in self.ready_workers if not any(f.strikes for f in w.flights.values())]
        if flight.strikes and time.monotonic() - flight.grounded_at < SOLITUDE_SECONDS:
            if len(self.ready_workers) < len(self._workers) and self.is_recovering:
                return []  # a suspect must not have the chance to kill the last one
            return [w for w in workers if not any(f.request.scope for f in w.flights.values())]
        if flight.is_on_trial:
            return [w for w in workers if not any(f.is_on_trial for f in w.flights.values())]
        return workers

    def _verdict(self, flight: Flight) -> RequestError | None:
        if flight.strikes >= MAX_STRIKES or flight.deaths >= MAX_DEATHS:
            return GenerationError(
                f"{flight.deaths} workers died while running this request.",
                code="worker_died",
                forbid_retry=True,
            )
        has_waited = time.monotonic() - flight.grounded_at > GROUNDED_SECONDS
        is_hopeless = not self.ready_workers and (has_waited or not self.is_recovering)
        return self._no_worker() if is_hopeless else None

    def _holders(self) -> Iterator[str]:
        flights = [*self.grounded.values(), *(f for w in self._workers for f in w.flights.values())]
        return (flight.request.scope for flight in flights if not flight.request.is_spare)

    def _no_worker(self) -> UnavailableError:
        return UnavailableError(f"No worker for {self._name} is ready.", code="no_worker")
