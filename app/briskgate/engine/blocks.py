"""Cache blocks: who holds each, and which prefix's KV or recurrent state it remembers."""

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
    parent: bytes = ROOT
    tokens: list[int] | None = None  # a part of a snapshot has none

    @classmethod
    def after(cls, parent: bytes, tokens: list[int]) -> "Contents":
        return cls(chain(parent, tokens), parent, tokens)


class BlockPool:
    """A block is held, idle or empty. An idle one keeps its contents until the space is needed."""

    def __init__(
        self, count: int, block_tokens: int, *, reuse: bool = True, state_blocks: int = 0
    ) -> None:
        self.count = count
        self.block_tokens = block_tokens
        self.state_blocks = state_blocks  # that one recurrent state takes
        self._reuse = reuse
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
        matches = [(b, common_length(self._contents[b].tokens or [], tokens)) for b in neighbours]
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

    def adopt(self, contents: Contents) -> int | None:
        """An idle block for these contents, to be filled before the next step. None if needless."""
        if not self.available or contents.name in self._by_name:
            return None
        block = self.allocate()
        self.publish(block, contents)
        self.release([block])
        return block

    def publish(self, block: int, contents: Contents) -> None:
        """Offer a block that will not be written again, unless another has the same contents."""
        name, parent, tokens = contents
        if self._reuse and name not in self._by_name:
            self._contents[block] = contents
            self._by_name[name] = block
            if tokens:
                self._by_start.setdefault((parent, tokens[0]), {})[block] = None

    def snapshot_names(self, prefix: bytes) -> list[bytes]:
        """Those of the blocks that hold the state after the prefix of this name."""
        return [prefix + part.to_bytes(4) for part in reversed(range(self.state_blocks))]

    def snapshot_marker(self, prefix: bytes) -> bytes:
        """The last of those, which is the last to be stored and the first to be evicted."""
        return prefix + bytes(4)

    def find_snapshot(self, prefix: bytes) -> list[int] | None:
        if self.snapshot_marker(prefix) not in self._by_name:
            return None
        blocks = self._find_all(self.snapshot_names(prefix))
        return blocks if len(blocks) == self.state_blocks else None

    def publish_snapshot(self, blocks: list[int], prefix: bytes) -> None:
        self.discard_snapshot(prefix)  # whatever eviction has left of an earlier one
        for block, name in zip(blocks, self.snapshot_names(prefix), strict=True):
            self.publish(block, Contents(name))

    def discard_snapshot(self, prefix: bytes) -> None:
        """Whoever holds its blocks keeps them."""
        for block in self._find_all(self.snapshot_names(prefix)):
            self._forget(block)
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)

    def _find_all(self, names: list[bytes]) -> list[int]:
        return [self._by_name[name] for name in names if name in self._by_name]

    def _forget(self, block: int) -> None:
        name, parent, tokens = self._contents.pop(block)
        del self._by_name[name]
        if not tokens:
            return
        neighbours = self._by_start[parent, tokens[0]]
        del neighbours[block]
        if not neighbours:
            del self._by_start[parent, tokens[0]]


def common_length(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
