"""A model that upstreams run."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

import briskgate
from briskgate.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Backend, Order
from briskgate.gateway.models.remote.relay import Relay
from briskgate.gateway.models.remote.request_body import request_body
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.prompt.fitting import Fitter, split
from briskgate.gateway.request import Chat, Request, guess_tokens
from briskgate.hashing import digest, source_digest
from briskgate.pool.shares import is_owed_a_share
from briskgate.settings import ModelEntry
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 2**17


class RemoteBackend(Backend):
    """With no tokenizer, lengths are guesses, so only the upstream refuses for length."""

    def __init__(self, entry: ModelEntry, metrics: Metrics) -> None:
        self.upstreams = Upstreams(entry, metrics)
        models = sorted({each.model for each in self.upstreams.members})
        code = source_digest(Path(briskgate.__file__).parent)
        super().__init__(
            entry, digest(models, entry.max_context, code), entry.max_context or DEFAULT_CONTEXT
        )
        self._fitter = Fitter(lambda chat, _: [0] * guess_tokens(chat), guess_tokens, self.context)
        self._running: dict[asyncio.Task[None], tuple[str, Generation]] = {}
        metrics.running.labels(self.name).set_function(self._running.__len__)

    @property
    def is_ready(self) -> bool:
        return bool(self.upstreams.healthy)

    def is_greedy(self, request: Request) -> bool:
        return request.sampling.get("temperature") == 0

    async def prepare(self, order: Order) -> Callable[[], Generation]:
        request, dropped = order.request, 0
        if isinstance(chat := request.prompts[0], Chat) and request.truncate:
            _, dropped = self._fitter.fit(chat, self.prompt_budget(request), may_drop=True)
            kept = [message for turn in split(chat.messages)[dropped:] for message in turn]
            request = replace(request, prompts=[replace(chat, messages=kept)])
        return lambda: self._start(order._replace(request=request), dropped)

    async def close(self) -> None:
        tasks = list(self._running)
        for _, generation in list(self._running.values()):
            generation.fail(UnavailableError("The server is shutting down.", code="shutting_down"))
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.upstreams.close()

    def _start(self, order: Order, dropped_turns: int) -> Generation:
        self._check_room(order.scope)
        request = order.request
        generation = Generation(len(request.prompts) * request.n, dropped_turns)
        generation.may_be_refused = generation.is_relayed = True
        relay = Relay(order, generation, sum(map(guess_tokens, request.prompts)))
        task = asyncio.create_task(self._relay(order, relay, generation))
        self._running[task] = order.scope, generation
        task.add_done_callback(self._running.pop)
        generation.on_end.append(task.cancel)  # which closes the upstream's stream
        if order.due:
            timer = asyncio.get_running_loop().call_later(
                order.due - time.perf_counter(), relay.expire
            )
            generation.on_end.append(timer.cancel)
        return generation

    def _check_room(self, scope: str) -> None:
        holders, capacity = (each for each, _ in self._running.values()), self.entry.max_streams
        if len(self._running) >= capacity and not is_owed_a_share(holders, scope, 1, capacity):
            raise OverloadedError(f"The queue for {self.name} is full.", code="queue_full")
        target_ms = self.entry.latency_target_ms or math.inf
        waits = (each.latency if each.streams else 0 for each in self.upstreams.healthy)
        if min(waits, default=0) * 1000 > target_ms:
            raise OverloadedError(
                f"{self.name} is too busy to start within {target_ms:g} ms.", code="latency_target"
            )

    async def _relay(self, order: Order, relay: Relay, generation: Generation) -> None:
        directives = {"no-cache": order.policy.read, "no-store": order.policy.write}
        control = ", ".join(name for name, is_allowed in directives.items() if not is_allowed)
        try:
            headers = current_trace().onward_headers | (
                {"Cache-Control": control} if control else {}
            )
            await self.upstreams.stream(*request_body(order.request), headers, relay)
            relay.finish()
        except RequestError as error:
            generation.fail(error)
        except Exception:
            log.exception("A stream from an upstream of %s failed", self.name)
            generation.fail(GenerationError("Internal error. The server's log has the cause."))
