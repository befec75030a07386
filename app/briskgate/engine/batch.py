"""What the scheduler asks a runner to compute in one step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. The KV of all before `start` is in `blocks` already."""

    tokens: list[int]
    start: int
    blocks: list[int]
    outputs: int  # the logits of its last so many tokens are wanted
    # For a model with recurrent layers, the blocks of the state after `start` tokens. It is updated
    # in place, but for the tokens up to each count in `later_states`, which write there instead.
    state: list[int] = field(default_factory=list)
    later_states: dict[int, list[int]] = field(default_factory=dict)
    adapter: Any = None  # as the runner's `load_adapter` gave it


class Fork(NamedTuple):
    """`target` starts as `source` does, even in what this step computes, and then differs."""

    source: int
    target: int
    shared: int  # positions


@dataclass(slots=True)
class Batch:
    spans: list[Span] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, done first
    forks: list[Fork] = field(default_factory=list)  # for the CPU runner only
    # What a runner may leave out, to save time. The first, unless it is 0, is how many of each
    # output's largest logits matter: the others may come out lower. The second cuts outputs short.
    top_logits: int = 0
    vocab_size: int | None = None
