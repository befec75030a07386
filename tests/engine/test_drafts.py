import random

from briskgate.engine.drafts import Drafter

TEXT = list(range(55_290, 55_330))  # across the surrogates, which are not ordinary characters


def follow(prompt, reply, least_chance=0.2):
    """The draft before each token of the reply."""
    drafter = Drafter()
    return [drafter.draft(prompt + reply[:n], least_chance, 99) for n in range(len(reply))]


def test_a_quotation_is_guessed_further_as_it_goes_on_and_found_again_after_an_edit():
    reply = [*TEXT[:20], 7, *TEXT[21:]]
    drafts = follow([*TEXT, 1], reply)
    assert drafts[:2] == [[], []]
    assert drafts[2] == TEXT[2:3]
    assert drafts[15][:8] == TEXT[15:23]
    assert (drafts[21], drafts[25][:2]) == ([], TEXT[25:27])


def test_a_loop_is_guessed_round_more_than_once_but_no_further_than_allowed():
    assert Drafter().draft([1, 2] * 10, 0.3, 5) == [1, 2, 1, 2, 1]
    assert Drafter().draft([1, 2] * 10, 0.3, 0) == []


def test_guessing_stops_by_itself_where_matches_mean_nothing():
    chance = random.Random(0)
    drafts = follow(*([chance.randrange(8) for _ in range(600)] for _ in range(2)), 0.35)
    assert any(drafts[:50])
    assert sum(map(len, drafts[300:])) < 15
