"""One sequence's guesses for one step: a chain of the likeliest, with the runner-up beside each."""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from briskgate.engine.drafts.proposer import Guess, Proposer
from briskgate.engine.sequence import Draft
from briskgate.protocol import DraftSource

LEAST_DOUBT = 0.01  # that any source is allowed
Offers = dict[DraftSource, list[Guess]]


class Node(NamedTuple):
    chance: float  # that it and all before it are right, and so the tokens that its row is worth
    depth: int
    is_alternative: bool
    token: int
    source: DraftSource


class GuessTree:
    def __init__(self, room: int) -> None:
        self._room = room  # the longest that the chain may be
        self.chain: list[int] = []
        self.nodes: list[Node] = []
        self.reach = 1.0  # the chance that the whole chain is right
        self._offers: list[Offers] = [{}]  # for each depth; the last is still open

    @property
    def best_offer(self) -> float:
        """The chance of the likeliest token offered so far to follow the chain."""
        return max((chance for chance, _, _ in _rank(self._offers[-1])), default=0.0)

    def can_grow(self, row_price: float) -> bool:
        return len(self.chain) < self._room and self.reach > row_price

    def ask(self, proposer: Proposer) -> None:
        if guesses := proposer.propose(self.chain):
            self._offers[-1][proposer.source] = guesses

    def grow(self) -> bool:
        """Add the likeliest offer to the chain. False if there was none."""
        ranked = _rank(self._offers[-1])[:2]
        if not ranked:
            return False
        depth = len(self.chain)
        for place, (chance, token, source) in enumerate(ranked):
            self.nodes.append(Node(self.reach * chance, depth, place > 0, token, source))
        chance, token, _ = ranked[0]
        self.chain.append(token)
        self.reach *= chance
        self._offers.append({})
        return True

    def prune(self, kept: Container[Node]) -> Draft:
        """`kept` must have the parent of each of its nodes, and the first beside each runner-up."""
        self.nodes = [node for node in self.nodes if node in kept]
        return Draft(
            [node.token for node in self.nodes if not node.is_alternative],
            {node.depth: node.token for node in self.nodes if node.is_alternative},
        )

    def hits(self, chosen: list[int]) -> list[Node]:
        """The nodes that the model chose."""
        return [
            node
            for node in self.nodes
            if chosen[: node.depth + 1] == [*self.chain[: node.depth], node.token]
        ]

    def learn(self, chosen: list[int]) -> None:
        """Score every offer that was made on the path that the model then took."""
        for depth, (offers, token) in enumerate(zip(self._offers, chosen, strict=False)):
            if chosen[:depth] != self.chain[:depth]:
                return
            for guesses in offers.values():
                for guess in guesses:
                    guess.rate.note(guess.token == token)


def _rank(offers: Offers) -> list[tuple[float, int, DraftSource]]:
    """Each token's chance and its strongest source, the likeliest first.

    The sources' odds are added up. So one source alone keeps its own chances, two that agree
    raise them, and two that disagree lower each other's.
    """
    odds: defaultdict[int, dict[DraftSource, float]] = defaultdict(dict)
    total = 1.0
    for source, guesses in offers.items():
        doubt = max(1 - sum(guess.rate.chance for guess in guesses), LEAST_DOUBT)
        for token, rate in guesses:
            odds[token][source] = rate.chance / doubt
            total += rate.chance / doubt
    ranked = [
        (sum(by_source.values()) / total, token, max(by_source, key=by_source.__getitem__))
        for token, by_source in odds.items()
    ]
    return sorted(ranked, reverse=True)
