"""Bounds the bytes of the bodies and stored history that requests hold at once.

A request takes several times those bytes of memory, as it is parsed, hashed and encoded.
"""

from collections import Counter

from briskgate.cgroups import available_memory
from briskgate.errors import OverloadedError
from briskgate.gateway.offload import INLINE_BYTES
from briskgate.telemetry.trace import Trace, current_trace

LARGEST_BODIES = 64
MEMORY_PARTS = 16


class BytesInFlight:
    def __init__(self) -> None:
        self.max_body_bytes = 0
        self.total = 0
        self._by_tenant: Counter[str] = Counter()
        self.measure_memory()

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
        kept_free = self._by_tenant[trace.tenant] + size if is_large else 0
        if self.total > trace.held_bytes and self.total + size + kept_free > self.limit:
            raise OverloadedError(
                "Too many large requests are under way. Try again in a moment.",
                code="too_many_bytes",
            )
        trace.held_bytes += size
        self._by_tenant[trace.tenant] += size
        self.total += size

    def release(self, trace: Trace) -> None:
        self._by_tenant[trace.tenant] -= trace.held_bytes
        self.total -= trace.held_bytes
