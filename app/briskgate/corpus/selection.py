"""Which records are used, and which are held out."""

import random
from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

from briskgate.corpus.record import Record

Item = TypeVar("Item")
MOST_HELD_OUT = 200


def spread_over(items: Sequence[Item], most: int) -> list[Item]:
    """Evenly from the whole file, which may be sorted by kind."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def split(records: list[Record], share: float, seed: int) -> tuple[list[Record], list[Record]]:
    """Those to learn from, shuffled, and those held out. Records that ask the same stay together,
    or a repeated one would be held out in name only."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        asked = [message.content for message in record.messages if message.role != "assistant"]
        groups.setdefault(repr([record.text, asked, record.tools]), []).append(record)
    shuffled = random.Random(seed).sample(list(groups.values()), len(groups))
    held = min(max(1, round(share * len(groups))), MOST_HELD_OUT, len(groups) - 1) if share else 0
    return list(chain(*shuffled[held:])), list(chain(*shuffled[:held]))
