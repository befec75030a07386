"""KV blocks: who holds each, and which prefix it remembers."""

import hashlib
from array import array
from collections import OrderedDict
from itertools import islice
from typing import NamedTuple

ROOT = b""
NEIGHBOURS_SEARCHED = 32  # bounds the search for a partial match behind a popular prefix


def chain(parent: bytes, tokens: list[int]) -> bytes:
    """Name a block by its tokens and, through its parent's name, by all that came before."""
    return hashlib.blake2b(parent + array("I", tokens).tobytes(), digest_size=16).digest()


def salted(name: bytes, scope: str) -> bytes:
    """A name that no chain of tokens leads to, outside this scope."""
    return hashlib.blake2b(name + scope.encode(), digest_size=16, person=b"scope").digest()


class Contents(NamedTuple):
    name: bytes
    parent: bytes
    tokens: list[int]


class BlockPool:
    """A block is held, idle or empty. An idle one keeps its contents until the space is needed."""

    def __init__(self, count: int, block_tokens: int, *, reuse: bool = True) -> None:
        self.count, self.block_tokens, self._reuse = count, block_tokens, reuse
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._empty = list(reversed(range(count)))
        self._contents: dict[int, Contents] = {}
        self._by_name: dict[bytes, int] = {}
        self._by_start: dict[tuple[bytes, int], dict[int, None]] = {}  # (parent, first token)

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.count - self.used

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def find_partial(self, parent: bytes, tokens: list[int]) -> tuple[int, int] | None:
        """The block after `parent` that starts with most of `tokens`, and how many of them."""
        if not tokens:
            return None
        neighbours = islice(
            reversed(self._by_start.get((parent, tokens[0]), {})), NEIGHBOURS_SEARCHED
        )
        matches = [(b, common_length(self._contents[b].tokens, tokens)) for b in neighbours]
        return max(matches, key=lambda match: match[1], default=None)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._contents:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def refresh(self, blocks: list[int]) -> None:
        """Make these the last that would be evicted."""
        for block in blocks:
            self.hold(block)
        self.release(blocks)

    def adopt(self, parent: bytes, tokens: list[int]) -> int | None:
        """An idle block for these contents, to be filled before the next step. None if needless."""
        if not self.available or chain(parent, tokens) in self._by_name:
            return None
        block = self.allocate()
        self.publish(block, parent, tokens)
        self.release([block])
        return block

    def publish(self, block: int, parent: bytes, tokens: list[int]) -> None:
        """Offer a block that will not be written again, unless another has the same contents."""
        name = chain(parent, tokens)
        if self._reuse and name not in self._by_name:
            self._contents[block] = Contents(name, parent, tokens)
            self._by_name[name] = block
            self._by_start.setdefault((parent, tokens[0]), {})[block] = None

    def _forget(self, block: int) -> None:
        name, parent, tokens = self._contents.pop(block)
        del self._by_name[name]
        neighbours = self._by_start[parent, tokens[0]]
        del neighbours[block]
        if not neighbours:
            del self._by_start[parent, tokens[0]]


def common_length(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
