"""Admits sequences, gives them to workers, and moves them when a worker dies."""

import time
from collections.abc import Iterator

from briskgate.errors import (
    GenerationError,
    InvalidRequestError,
    RequestError,
    UnavailableError,
    queue_full,
    too_busy,
)
from briskgate.pool.in_flight import InFlight, Listener
from briskgate.pool.process import WorkerProcess
from briskgate.pool.routing import Router
from briskgate.pool.shares import is_owed_a_share
from briskgate.protocol import Generate

MAX_FAILED_RETRIES = 2
MAX_CRASHES = 8
ISOLATION_SECONDS = 45  # the longest that a suspect waits for a worker of its own
PAUSE_SECONDS = 60  # the longest wait for a worker
TARGET_SHARE = 0.8  # of the latency target, leaving the rest for the forecast's errors


class Dispatcher:
    """A sequence whose worker crashed is retried, and each worker retries one at a time.

    If that worker crashes too before the sequence has a token, the sequence is a suspect. It is
    then tried on a worker with no other work, so that the blame never falls on a bystander.
    """

    def __init__(
        self, name: str, workers: list[WorkerProcess], router: Router, capacity: int
    ) -> None:
        self._name = name
        self._workers = workers
        self._router = router
        self._capacity = capacity
        self.paused: dict[int, InFlight] = {}  # sequences with no worker, oldest first
        self.is_recovering = True  # false while replacements fail to load

    @property
    def ready_workers(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.state == "ready"]

    def check_room(self, scope: str, sequences: int, *, may_wait: bool) -> None:
        """Raises unless so many can be submitted. With `may_wait`, a worker that is being replaced
        will do."""
        if not (self.ready_workers or (may_wait and self.is_recovering)):
            raise self._no_worker()
        if sequences > self._capacity:
            raise InvalidRequestError(
                f"This call asks for {sequences} choices, and the server takes {self._capacity}.",
                param="n",
            )
        total = len(self.paused) + sum(worker.load for worker in self._workers) + sequences
        if total <= self._capacity:
            return
        if not is_owed_a_share(self._holders(), scope, sequences, self._capacity):
            raise queue_full(self._name)

    def check_latency(self, request: Generate, target: float) -> None:
        """An idle worker refuses nothing: waiting would not make that prompt any faster."""
        if workers := self.ready_workers:
            route = self._router.choose(workers, request)
            if route.worker.load and route.seconds > target * TARGET_SHARE:
                raise too_busy(self._name, target * 1e3)

    def submit(self, request: Generate, listener: Listener) -> None:
        sequence = InFlight(request, listener)
        if workers := self._eligible_workers(sequence):
            self._send(sequence, workers)
        else:
            self.paused[request.id] = sequence

    def cancel(self, id_: int) -> None:
        """Does nothing if the sequence has ended."""
        self.paused.pop(id_, None)
        for worker in self._workers:
            worker.cancel(id_)

    def retry(self, sequences: list[InFlight]) -> None:
        """Takes over the sequences of a worker that has crashed."""
        for sequence in sequences:
            sequence.note_crash()
            self.paused[sequence.request.id] = sequence
        self.resume()

    def resume(self) -> None:
        """Sends on, or fails, each paused sequence that need wait no longer.

        Call it whenever a worker has come, gone or answered, and now and then.
        """
        for id_, sequence in sorted(self.paused.items(), key=lambda item: -item[1].failed_retries):
            if id_ not in self.paused:  # a listener cancelled it when another failed
                continue
            if error := self._reason_to_give_up(sequence):
                self.paused.pop(id_).listener.on_failure(error)
            elif workers := self._eligible_workers(sequence):
                self._send(self.paused.pop(id_), workers)

    def _send(self, sequence: InFlight, workers: list[WorkerProcess]) -> None:
        remainder = sequence.remainder()
        route = self._router.choose(workers, remainder)
        self._router.record(route, sequence)
        route.worker.submit(remainder, sequence)

    def _eligible_workers(self, sequence: InFlight) -> list[WorkerProcess]:
        ready = self.ready_workers
        workers = [w for w in ready if not any(each.is_suspect for each in w.in_flight.values())]
        if sequence.is_suspect and time.monotonic() - sequence.paused_at < ISOLATION_SECONDS:
            if len(ready) < len(self._workers) and self.is_recovering:
                return []  # a suspect must not have the chance to crash the last one
            return [w for w in workers if not any(s.request.scope for s in w.in_flight.values())]
        if sequence.is_retrying:
            return [w for w in workers if not any(s.is_retrying for s in w.in_flight.values())]
        return workers

    def _reason_to_give_up(self, sequence: InFlight) -> RequestError | None:
        if sequence.failed_retries >= MAX_FAILED_RETRIES or sequence.crashes >= MAX_CRASHES:
            return GenerationError(
                f"{sequence.crashes} workers died while running this request.",
                code="worker_died",
                forbid_retry=True,
            )
        has_waited = time.monotonic() - sequence.paused_at > PAUSE_SECONDS
        is_hopeless = not self.ready_workers and (has_waited or not self.is_recovering)
        return self._no_worker() if is_hopeless else None

    def _holders(self) -> Iterator[str]:
        """The scope of each sequence that holds a place in the queue."""
        running = (each for worker in self._workers for each in worker.in_flight.values())
        sequences = [*self.paused.values(), *running]
        return (each.request.scope for each in sequences if not each.request.is_spare)

    def _no_worker(self) -> UnavailableError:
        return UnavailableError(f"No worker for {self._name} is ready.", code="no_worker")
