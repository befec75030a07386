"""Who gets in when a queue is full."""

from collections import Counter
from collections.abc import Iterable


def is_owed_a_share(holders: Iterable[str], scope: str, places: int, capacity: int) -> bool:
    """One tenant may fill a queue, but that must not shut the others out."""
    held = Counter(holders)
    held[scope] += places
    return held.total() <= 2 * capacity and held[scope] <= capacity // len(held)
