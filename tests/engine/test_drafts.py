import math
import random

import pytest

from briskgate.engine.drafts.cost import PassCost
from briskgate.engine.drafts.matching import ContextProposer, PredictionProposer
from briskgate.engine.drafts.proposer import Guess, HitRate
from briskgate.engine.drafts.replies import ReplyIndex, ReplyProposer
from briskgate.engine.drafts.tree import GuessTree
from briskgate.protocol import ExpertFacts

TEXT = list(range(55_290, 55_330))  # across the surrogates, which are not ordinary characters


def grow(proposers, least_chance, room=15):
    tree = GuessTree(room)
    while tree.can_grow(least_chance):
        for proposer in proposers:
            tree.ask(proposer)
        if not tree.grow():
            break
    return tree


def follow(proposer, reply, least_chance=0.2):
    """The chain that is guessed before each token of the reply."""
    chains = []
    for token in reply:
        tree = grow([proposer], least_chance)
        chains.append(tree.prune([n for n in tree.nodes if n.chance > least_chance]).chain)
        tree.learn([token])
        proposer.observe(token)
    return chains


class Fixed:
    def __init__(self, source, chances):
        self.source = source
        self.guesses = [Guess(token, HitRate(chance, 0.5)) for token, chance in chances.items()]

    def propose(self, guessed):
        return self.guesses


def test_a_quotation_is_guessed_further_as_it_goes_on_and_found_again_after_an_edit():
    chains = follow(ContextProposer([*TEXT, 1]), [*TEXT[:20], 7, *TEXT[21:]])
    assert chains[:3] == [[], [], TEXT[2:3]]
    assert chains[15][:8] == TEXT[15:23]
    assert (chains[21], chains[25][:2]) == ([], TEXT[25:27])


def test_a_loop_is_guessed_round_more_than_once_but_no_further_than_allowed():
    proposer = ContextProposer([1, 2] * 10)
    proposer.observe(1)
    assert grow([proposer], 0.3, room=5).chain == [2, 1, 2, 1, 2]
    assert grow([proposer], 0.3, room=0).chain == []


def test_guessing_stops_by_itself_where_matches_mean_nothing():
    chance = random.Random(0)
    prompt, reply = (chance.choices(range(8), k=600) for _ in range(2))
    chains = follow(ContextProposer(prompt), reply, 0.35)
    assert any(chains[:50])
    assert sum(map(len, chains[300:])) < 15


@pytest.mark.parametrize("edit", [[], [7], [7, 8, 9]], ids=["deletion", "change", "insertion"])
def test_a_prediction_is_trusted_at_once_and_resumed_after_an_edit(edit):
    reply = [*TEXT[:10], *edit, *TEXT[11:]]
    chains = follow(PredictionProposer(TEXT, []), reply)
    assert chains[0][:8] == TEXT[:8]
    assert chains[reply.index(TEXT[15])][:3] == TEXT[15:18]


def test_a_prediction_is_found_in_its_place_after_a_change_of_worker():
    assert follow(PredictionProposer(TEXT, TEXT[:12]), TEXT[12:])[0][:4] == TEXT[12:16]


def say(index, reply, may_add=True):
    return follow(ReplyProposer(index, [1, 2, 3], may_add=may_add), reply)


def test_the_commonest_continuation_of_earlier_replies_is_guessed():
    index = ReplyIndex(2**20)
    assert not any(say(index, TEXT))
    for ending in (7, 7, 8, 7, 9):
        say(index, [*TEXT[:5], ending])
    assert say(index, TEXT)[3][:3] == [*TEXT[3:5], 7]


def test_a_changed_answer_takes_over_however_long_the_old_one_was_given():
    index = ReplyIndex(2**20)
    for ending in [7] * 100 + [8] * 14:
        say(index, [*TEXT[:5], ending])
    assert say(index, TEXT)[5][:1] == [8]


def test_a_reply_that_may_not_be_kept_is_guessed_but_leaves_nothing():
    index = ReplyIndex(2**20)
    say(index, TEXT[:20])
    before = index._table[:]
    assert any(say(index, TEXT, may_add=False))
    assert index._table[:] == before


def test_an_erased_index_takes_nothing_more_from_a_reply_under_way():
    index = ReplyIndex(2**20)
    say(index, TEXT)
    proposer = ReplyProposer(index, [1, 2, 3], may_add=True)
    assert any(follow(proposer, TEXT[:5]))
    index.erase()
    assert not any(follow(proposer, TEXT[5:] + TEXT))


@pytest.mark.parametrize("size", [1, 2**12, 2**22])
def test_the_index_keeps_to_its_size_and_keeps_what_it_knows_as_it_grows(size):
    index = ReplyIndex(size)
    say(index, TEXT)
    noise = ReplyProposer(index, [], may_add=True)
    for token in random.Random(0).choices(range(1000), k=5000):
        noise.observe(token)
    assert len(index._table) == index._slots * 8 <= max(size, 8)
    hits = sum(chain[:1] == [token] for chain, token in zip(say(index, TEXT), TEXT, strict=True))
    assert (hits > 35) == (size == 2**22)


def test_the_likeliest_source_wins_and_the_next_is_the_alternative():
    tree = grow([Fixed("context", {1: 0.4}), Fixed("model", {2: 0.7, 3: 0.1})], 0, room=1)
    draft = tree.prune(tree.nodes)
    assert (draft.chain, draft.alternatives) == ([2], {0: 1})
    assert [node.source for node in tree.hits([1, 9])] == ["context"]


def test_sources_that_agree_are_believed_more_and_each_learns_from_the_outcome():
    sources = [Fixed("context", {1: 0.5}), Fixed("replies", {1: 0.5}), Fixed("model", {2: 0.6})]
    assert grow(sources[:2], 0, room=1).reach > 0.6
    tree = grow(sources, 0, room=1)
    assert tree.chain == [1]
    tree.learn([2])
    assert [source.guesses[0].rate.chance for source in sources] == [0.25, 0.25, 0.8]


@pytest.mark.parametrize("free_rows", [2, 16])
def test_the_cost_of_a_row_is_learnt_from_passes(free_rows):
    def seconds(rows):
        return 0.05 * max(1, rows / free_rows)

    cost = PassCost()
    for rows in [1, 64, 3, 1, 8] * 60:
        cost.note(rows, seconds(rows))
    assert [cost.seconds(rows) for rows in (1, 8, 64)] == pytest.approx(
        [seconds(rows) for rows in (1, 8, 64)], rel=0.2
    )
    before = cost.seconds(1)
    cost.note(1, 100.0)  # the process lost its core
    assert cost.seconds(1) < 1.1 * before


def test_more_rows_are_known_to_read_more_experts_and_their_share_is_learnt():
    def seconds(rows):
        return math.hypot(0.002 + 0.06 * (1 - 0.75**rows), 0.001 * rows)

    experts = PassCost(ExpertFacts(count=32, per_token=8, share_of_reading=0.7))
    dense = PassCost()
    for cost in (experts, dense):
        cost.note(1, seconds(1))
    assert experts.seconds(3) > 1.8 * seconds(1) > 1.6 * dense.seconds(3)
    for rows in [1, 100, 2, 1, 4] * 100:
        experts.note(rows, seconds(rows))
    assert experts.seconds(7) == pytest.approx(seconds(7), rel=0.1)  # which it has never run


def test_a_step_at_the_end_of_a_tile_is_learnt():
    cost = PassCost()
    for rows in [128, 1, 7, 8, 9, 10] * 50:
        cost.note(rows, 0.05 + 0.04 * -(-rows // 8))
    assert cost.seconds(9) - cost.seconds(8) > 0.03 > 5 * abs(cost.seconds(8) - cost.seconds(7))
