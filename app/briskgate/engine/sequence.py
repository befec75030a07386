"""One prompt and its reply so far."""

from bisect import bisect_left
from dataclasses import dataclass, field

from briskgate.engine.blocks import ROOT, BlockPool, Contents, chain, salted


@dataclass(frozen=True, slots=True)
class Draft:
    """Guessed tokens, computed after a sequence's own in one step."""

    chain: list[int] = field(default_factory=list)
    alternatives: dict[int, int] = field(default_factory=dict)  # to the chain's token at an index

    @property
    def rows(self) -> int:
        return len(self.chain) + len(self.alternatives)


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: list[int]
    scope: str = ""  # past its public blocks, it shares KV only within this; "" is public
    public_blocks: int = 0
    is_spare: bool = False  # computed only while there is nothing else to do
    priority: int = 0  # among its scope's that wait, lower goes first
    epoch: int = 0  # it shares KV within its scope only with those of the same
    may_store: bool = False  # its KV may go to the context cache
    adapter: object = None  # as the runner has loaded it.
    computed: int = 0  # how many tokens have their KV in `blocks`
    blocks: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # of the prompt, found when it was first admitted
    restored_tokens: int = 0  # fetched for it from the context cache
    limit: int = 0  # the most tokens that it will have
    unscored: range = range(0)  # the positions whose logits are still wanted, to score its prompt
    draft: Draft = field(default_factory=Draft)  # of the latest step
    forks: dict[int, int] = field(default_factory=dict)  # the block of each of its alternatives
    snapshot_points: set[int] = field(default_factory=set)  # in blocks, for a recurrent state
    root: bytes = ROOT  # of its chain of names. Each adapter has its own
    _names: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        self._names = [self.root]

    @property
    def cache_salt(self) -> str:
        return f"{self.scope}:{self.epoch}"

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache, which has no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def prefix_name(self, blocks: int, block_tokens: int) -> bytes:
        """The name of its first so many full blocks."""
        while (known := len(self._names) - 1) < blocks:
            tokens = self.tokens[known * block_tokens : (known + 1) * block_tokens]
            self._names.append(chain(self.parent_name(known, block_tokens), tokens))
        return self._names[blocks]

    def contents(self, index: int, block_tokens: int) -> Contents:
        """Of the full block at this index."""
        name = self.prefix_name(index + 1, block_tokens)
        tokens = self.tokens[index * block_tokens : (index + 1) * block_tokens]
        return Contents(name, self.parent_name(index, block_tokens), tokens)

    def cached_blocks(self, pool: BlockPool, tokens: int) -> list[int]:
        """The full ones that the pool has of its first so many tokens."""
        blocks: list[int] = []
        while len(blocks) < tokens // pool.block_tokens:
            if (block := pool.find(self.prefix_name(len(blocks) + 1, pool.block_tokens))) is None:
                break
            blocks.append(block)
        return blocks

    def common_blocks(self, other: "Sequence", most: int, block_tokens: int) -> int:
        """How many of their first `most` full blocks they could share."""

        def differs(blocks: int) -> bool:
            return self.prefix_name(blocks, block_tokens) != other.prefix_name(blocks, block_tokens)

        return bisect_left(range(1, most + 1), True, key=differs)

    def share_names(self, other: "Sequence", blocks: int, block_tokens: int) -> None:
        """Takes the names of so many blocks from a sequence of its scope that starts with them."""
        other.prefix_name(blocks, block_tokens)
        self._names = other._names[: blocks + 1]

    def parent_name(self, index: int, block_tokens: int) -> bytes:
        """What the block at this index is chained to. The first private one takes the salt."""
        name = self.prefix_name(index, block_tokens)
        return salted(name, self.cache_salt) if self.scope and index == self.public_blocks else name
