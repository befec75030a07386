"""Decides, for each step, which guesses are worth their rows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import accumulate

from briskgate.engine.drafts.cost import PassCost
from briskgate.engine.drafts.matching import ContextProposer, PredictionProposer
from briskgate.engine.drafts.proposer import Proposer
from briskgate.engine.drafts.replies import ReplyIndex, ReplyProposer
from briskgate.engine.drafts.tree import GuessTree, Node
from briskgate.engine.sequence import Draft, Sequence
from briskgate.protocol import DraftSource, Generate, Load, ModelFacts
from briskgate.runners.sampling import Sampler
from briskgate.worker.drafts.model import DraftModel, ModelProposer
from briskgate.worker.drafts.passes import DraftRunner

LONGEST_CHAIN = 15
DEAREST_ROW = 0.95  # in tokens. At a higher price no guess could pay, so none is looked for
LEARNING_RATE = 0.05


@dataclass(eq=False)
class Stream:
    """A sequence's sources, and its guesses in the current step."""

    sequence: Sequence
    lookups: list[Proposer]  # the sources that cost next to nothing
    prediction: PredictionProposer | None
    model: ModelProposer | None
    has_token: bool = False
    tree: GuessTree = field(default_factory=lambda: GuessTree(0))
    chosen: list[int] = field(default_factory=list)


class Drafter:
    """Time has a price: the tokens that the streams have lately been getting for it. A row, or a
    pass of the draft model, is bought only if the tokens that it is likely to add exceed its price.
    So guessing backs off by itself when it misses, and when a full batch leaves no row cheap."""

    def __init__(self, load: Load, facts: ModelFacts, draft_runner: DraftRunner | None) -> None:
        self.cost = PassCost(facts.experts)  # of the served model
        self._model = draft_runner and DraftModel(draft_runner, facts.vocab_size, load.step_tokens)
        self._index_bytes = load.reply_index_bytes
        self._all_index_bytes = max(load.all_index_bytes, load.reply_index_bytes)
        self._indexes: dict[str, ReplyIndex] = {}  # by cache salt, the last used last
        self._streams: dict[Sequence, Stream] = {}
        self._drafted: list[Stream] = []  # in the current step
        self._draft_seconds = 0.0  # likewise
        # Recent averages for a step, each over what it would be with no guesses.
        self._tokens = 1.0
        self._time = 1.0

    def add(self, request: Generate, sequence: Sequence, sampler: Sampler) -> None:
        lookups: list[Proposer] = [ContextProposer(sequence.tokens)]
        salt = sequence.cache_salt
        if request.may_store and self._index_bytes and salt not in self._indexes:
            self._indexes[salt] = ReplyIndex(self._index_bytes)
        if index := self._indexes.pop(salt, None):
            self._make_room_for(index)
            self._indexes[salt] = index
            lookups.append(ReplyProposer(index, sequence.tokens, may_add=request.may_store))
        prediction = None
        if request.prediction:
            prediction = PredictionProposer(request.prediction, request.resumed)
            lookups.append(prediction)
        model = self._model.proposer(sequence, sampler) if self._model else None
        self._streams[sequence] = Stream(sequence, lookups, prediction, model)

    def _make_room_for(self, index: ReplyIndex) -> None:
        """Tokens, reloads and adapters bring scopes that the start did not count on."""
        excess = (
            index.size + sum(each.size for each in self._indexes.values()) - self._all_index_bytes
        )
        while excess > 0 and self._indexes:
            oldest = self._indexes.pop(next(iter(self._indexes)))
            excess -= oldest.size
            oldest.erase()

    def remove(self, sequence: Sequence) -> None:
        if self._streams.pop(sequence, None) and self._model:
            self._model.runner.release(sequence)

    def forget(self, pattern: str) -> None:
        for salt in [salt for salt in self._indexes if fnmatchcase(salt, pattern)]:
            self._indexes.pop(salt).erase()

    def observe(self, sequence: Sequence) -> bool:
        """Take in its new token. Returns whether its prediction had that token."""
        if not (stream := self._streams.get(sequence)):
            return False
        token = sequence.tokens[-1]
        is_predicted = bool(stream.prediction and stream.prediction.foresees(token))
        stream.has_token = True
        stream.chosen.append(token)
        for proposer in (*stream.lookups, *filter(None, [stream.model])):
            proposer.observe(token)
        return is_predicted

    def draft(
        self, has_mail: Callable[[], bool], rooms: dict[Sequence, int], most_rows: int
    ) -> dict[Sequence, Draft]:
        streams = [self._streams[sequence] for sequence in rooms if sequence in self._streams]
        if len(streams) < len(rooms) or not all(stream.has_token for stream in streams):
            return {}  # someone is waiting for a first token
        self._drafted = streams
        for stream in streams:
            stream.tree = GuessTree(min(rooms[stream.sequence], LONGEST_CHAIN))
            stream.chosen = []
        self._grow_trees(has_mail)
        return self._prune_trees(most_rows)

    def settle(self) -> dict[DraftSource, tuple[int, int]]:
        """Learn from the step. Returns the guesses that it computed and accepted, by source."""
        proposed: Counter[DraftSource] = Counter()
        accepted: Counter[DraftSource] = Counter()
        for stream in self._drafted:
            stream.tree.learn(stream.chosen)
            proposed.update(node.source for node in stream.tree.nodes)
            accepted.update(node.source for node in stream.tree.hits(stream.chosen))
        if count := len(self._drafted):
            tokens = sum(len(stream.chosen) for stream in self._drafted)
            seconds = self.cost.seconds(count + proposed.total()) + self._draft_seconds
            self._tokens += LEARNING_RATE * (tokens / count - self._tokens)
            self._time += LEARNING_RATE * (seconds / self.cost.seconds(count) - self._time)
        self._drafted = []
        self._draft_seconds = 0.0
        return {source: (proposed[source], accepted[source]) for source in proposed}

    def _price(self, seconds: float) -> float:
        """In tokens."""
        count = len(self._drafted)
        speedup = max(1.0, self._tokens / self._time)
        return seconds * speedup * count / self.cost.seconds(count)

    def _row_price(self, rows: int) -> float:
        """Of one more, beside the streams' own and so many guessed."""
        rows += len(self._drafted)
        return self._price(self.cost.trend(rows + 1) - self.cost.trend(rows))

    def _grow_trees(self, has_mail: Callable[[], bool]) -> None:
        """All a level at a time, so that the draft model runs one batch for each."""
        growing = self._drafted
        rows = 0
        while (row_price := self._row_price(rows)) < DEAREST_ROW:
            growing = [each for each in growing if each.tree.can_grow(row_price)]
            if not growing:
                return
            for stream in growing:
                for proposer in stream.lookups:
                    stream.tree.ask(proposer)
            if self._model and not has_mail():
                self._ask_model(self._model, growing, row_price)
            growing = [stream for stream in growing if stream.tree.grow()]
            rows += sum(stream.tree.reach > row_price for stream in growing)

    def _ask_model(self, model: DraftModel, streams: list[Stream], row_price: float) -> None:
        """For those whose guess it is likely to improve, if together they pay for its pass."""
        step_seconds = self.cost.seconds(len(self._drafted))
        gains: dict[ModelProposer, float] = {}
        trees: dict[ModelProposer, GuessTree] = {}
        for stream in streams:
            if proposer := stream.model:
                tree = stream.tree
                gain = tree.reach * proposer.hit_rate - max(tree.reach * tree.best_offer, row_price)
                if gain > 0 and model.is_worth_reading(proposer, step_seconds / len(self._drafted)):
                    gains[proposer] = gain
                    trees[proposer] = tree
        seconds = model.cost.seconds(len(gains)) if model.cost.is_known else 0.0
        if sum(gains.values()) > self._price(seconds):
            model.run({proposer: tree.chain for proposer, tree in trees.items()}, step_seconds)
            self._draft_seconds += seconds
            for proposer, tree in trees.items():
                tree.ask(proposer)

    def _prune_trees(self, most_rows: int) -> dict[Sequence, Draft]:
        """Keep as many of the likeliest nodes as are worth most, less the price of their rows."""
        kept: dict[Stream, list[Node]] = {stream: [] for stream in self._drafted}
        nodes = [(node, stream) for stream in self._drafted for node in stream.tree.nodes]
        nodes.sort(key=lambda pair: -pair[0].chance)  # which is stable, so parents stay first
        gains = accumulate((node.chance for node, _ in nodes[:most_rows]), initial=0.0)
        price = self._price(1.0)
        worths = [
            gain - price * self.cost.seconds(rows)
            for rows, gain in enumerate(gains, start=len(self._drafted))
        ]
        for node, stream in nodes[: worths.index(max(worths))]:
            kept[stream].append(node)
        return {stream.sequence: stream.tree.prune(nodes) for stream, nodes in kept.items()}
