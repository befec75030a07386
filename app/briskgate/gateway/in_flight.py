"""Bounds the bytes of the bodies and stored history that requests hold at once.

A request takes several times those bytes of memory, as it is parsed, hashed and encoded.
"""

from briskgate.cgroups import available_memory
from briskgate.errors import OverloadedError
from briskgate.gateway.occupancy import Occupancy
from briskgate.gateway.offload import INLINE_BYTES
from briskgate.telemetry.trace import Trace, current_trace

LARGEST_BODIES = 64
MEMORY_PARTS = 16


class BytesInFlight:
    def __init__(self, occupancy: Occupancy) -> None:
        self.max_body_bytes = 0
        self._occupancy = occupancy
        self.measure_memory()

    @property
    def total(self) -> int:
        return self._occupancy.total("bytes", "")

    @property
    def limit(self) -> int:
        return min(LARGEST_BODIES * self.max_body_bytes, self._memory_bytes // MEMORY_PARTS)

    def measure_memory(self) -> None:
        """Call it again once the models have taken theirs."""
        self._memory_bytes = available_memory()

    def take(self, size: int) -> None:
        """Counts them until the current request ends, or raises OverloadedError.

        A large request must leave as much free as its tenant then holds, so there is room for other
        tenants and for small requests. One that is alone is always let in.
        """
        trace = current_trace()
        if not trace.id:  # no request will give them back
            return
        is_large = trace.held_bytes + size > INLINE_BYTES
        kept_free = self._occupancy.total("tenant's bytes", trace.tenant) + size if is_large else 0
        total = self.total
        if total > trace.held_bytes and total + size + kept_free > self.limit:
            raise OverloadedError(
                "Too many large requests are under way. Try again in a moment.",
                code="too_many_bytes",
            )
        self._add(trace, size)

    def release(self, trace: Trace) -> None:
        self._add(trace, -trace.held_bytes)

    def _add(self, trace: Trace, size: int) -> None:
        trace.held_bytes += size
        self._occupancy.add("tenant's bytes", trace.tenant, size)
        self._occupancy.add("bytes", "", size)
