"""Shares memory among the local models, which may load at the same time."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from typing import Protocol

from briskgate.errors import StartupError
from briskgate.protocol import ModelFacts, Plan
from briskgate.settings import ModelEntry
from briskgate.settings.schema import MEGABYTE

BUSY_SECONDS = 30  # how long a load waits for busy models to give up their memory
LOADING_SECONDS = 600  # and for other loads that have the memory it needs
LOAD_PEAK = 2  # while a model loads, it may take this many times the memory that it ends with


class Resident(Protocol):
    entry: ModelEntry
    last_used: float

    @property
    def can_unload(self) -> bool: ...

    async def unload(self, why: str) -> None:
        """Ends with a call to `MemoryBudget.release`."""


class MemoryBudget:
    """A model reserves its share before it loads, so the shares add up without a lock."""

    def __init__(self, limit: float | None) -> None:
        self._limit = limit or math.inf
        self._shares: dict[Resident, int] = {}
        self._loading: set[Resident] = set()
        self._changed = asyncio.Event()
        self.revision = 0  # grows whenever a model has loaded or unloaded

    def share_of(self, model: Resident) -> int:
        return self._shares.get(model, 0)

    def require(self, plan: Plan) -> None:
        """Raises StartupError if the plan would not fit even with every lazy model unloaded."""
        fixed = sum(share for model, share in self._shares.items() if not model.entry.lazy)
        needed = memory_needed(plan)
        left = self._limit - fixed
        if needed > left:
            draft = ", with the draft model's," if plan.draft else ""
            others = ", or make other models lazy" if fixed else ""
            raise StartupError(
                f"The weights and KV cache{draft} need {needed / MEGABYTE:.0f} MB, and "
                f"--memory-budget-mb leaves {left / MEGABYTE:.0f}. Raise that, or lower "
                f"--kv-cache-mb{others}."
            )

    async def make_room(self, model: Resident, plan: Plan, free_bytes: int | None) -> None:
        """Unloads the least recently used models until the plan fits, waiting for busy ones.

        `free_bytes` is what its devices had free when it was planned. If that may not be enough for
        it and the loads under way, it waits for those, so that it is not planned on their memory.
        """
        needed = memory_needed(plan)
        loading_deadline = time.monotonic() + LOADING_SECONDS
        busy_deadline = time.monotonic() + BUSY_SECONDS
        while True:
            self.require(plan)
            fits = needed + sum(self._shares.values()) <= self._limit
            if fits and not self._may_collide(needed, free_bytes):
                return
            idle = [each for each in self._shares if each.can_unload]
            if idle and not fits:
                oldest = min(idle, key=lambda each: each.last_used)
                await oldest.unload(f"to make room for {model.entry.served_name}")
            elif self._loading:
                await self._wait_for_change(loading_deadline, "still loading")
                busy_deadline = time.monotonic() + BUSY_SECONDS
            else:
                await self._wait_for_change(busy_deadline, "busy")

    @contextlib.contextmanager
    def reserve(self, model: Resident, plan: Plan) -> Iterator[None]:
        """Holds the plan's memory during a load. Enter it straight after `make_room`."""
        self._shares[model] = memory_needed(plan)
        self._loading.add(model)
        try:
            yield
        finally:
            self._loading.remove(model)
            self.revision += 1
            self._changed.set()

    def note_loaded(self, model: Resident, plan: Plan, facts: ModelFacts) -> None:
        """Replaces the estimate by what was really loaded."""
        self._shares[model] = memory_needed(plan, facts)

    def note_idle(self) -> None:
        self._changed.set()

    def release(self, model: Resident) -> None:
        if self._shares.pop(model, None) is not None:
            self.revision += 1
            self._changed.set()

    def _may_collide(self, needed: int, free_bytes: int | None) -> bool:
        if not self._loading or free_bytes is None:
            return False
        under_way = sum(map(self.share_of, self._loading))
        return (needed + under_way) * LOAD_PEAK > free_bytes

    async def _wait_for_change(self, deadline: float, state: str) -> None:
        if time.monotonic() >= deadline:
            raise StartupError(f"The memory budget is taken by models that are {state}.")
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), deadline - time.monotonic())


def memory_needed(plan: Plan, facts: ModelFacts | None = None) -> int:
    """The most that a model's workers can hold. It is an estimate until there are `facts`."""
    weights = (facts or plan).weight_bytes * plan.weight_copies
    own = weights + plan.kv_bytes * len(plan.devices)
    if plan.draft and plan.draft.plan:
        return own + memory_needed(plan.draft.plan, facts.draft if facts else None)
    return own
