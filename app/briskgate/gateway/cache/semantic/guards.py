"""Rules out pairs of questions that an encoder finds alike, and that need different answers.

An encoder barely tells a word from its opposite, and no list has every opposite. But one who asks
something else changes a word and keeps the rest, while one who rewords changes much. So a change of
one word, or in one place, is taken to matter whatever the word is, unless it is a known synonym.
"""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from briskgate.gateway.cache.semantic import english
from briskgate.gateway.cache.semantic.wording import LITERAL, STOP, Wording, term_of

DECISIVE = frozenset(map(term_of, english.DECISIVE))
OPPOSITES = [frozenset(map(term_of, group)) for group in english.OPPOSITES]
PASSED_OVER = english.FILLERS | {STOP}
PHRASE_ENDS = english.PREPOSITIONS | english.CLAUSE_OPENERS | {STOP}


class Sides(NamedTuple):
    """The terms around one term."""

    before: set[str]  # as far as the start of its phrase
    after: set[str]  # as far as the end of its phrase
    later: set[str]  # as far as the end of the question


def essentials(wording: Wording) -> list[str]:
    """What must be the same: numbers, addresses, ids and symbols in their order, and negations."""
    literals = [term for term in wording.terms if term[0] == LITERAL]
    return literals + sorted(DECISIVE.intersection(wording.terms))


def objection(one: Wording, other: Wording) -> str | None:
    """The name of the first guard that finds the questions different."""
    found = (name for name, guard in GUARDS.items() if guard(one, other) or guard(other, one))
    return next(found, None)


def _has_other_essentials(one: Wording, other: Wording) -> bool:
    return essentials(one) != essentials(other)


def _has_another_name(one: Wording, other: Wording) -> bool:
    return not (one.beyond(other) & set(one.content)).isdisjoint(one.names)


def _negates_a_word(one: Wording, other: Wording) -> bool:
    own = one.beyond(other)
    prefixes = english.NEGATING_PREFIXES
    bare = {t.removeprefix(prefix) for t in own for prefix in prefixes if t.startswith(prefix)}
    return any(len(term) > 2 for term in bare.intersection(other.terms))


def _negates_elsewhere(one: Wording, other: Wording) -> bool:
    """As in "I can log in but I cannot pay"."""
    for term in DECISIVE.intersection(one.terms):
        ours = _clauses_with(term, one)
        theirs = _clauses_with(term, other)
        if (ours - theirs) & set(other.terms) and (theirs - ours) & set(one.terms):
            return True
    return False


def _has_an_opposite(one: Wording, other: Wording) -> bool:
    ours = one.beyond(other)
    theirs = other.beyond(one)
    return any(ours & group and theirs & group for group in OPPOSITES)


def _replaces_a_word(one: Wording, other: Wording) -> bool:
    if set(one.content) == set(other.content):
        return _differ_in(english.ASKING, one, other) or _differ_in(english.TENSES, one, other)
    ours = set(one.content) - set(other.content)
    theirs = set(other.content) - set(one.content)
    is_in_place = _insertions(one.substance, other) & _insertions(other.substance, one)
    return len(ours) == len(theirs) == 1 or bool(is_in_place)


def _replaces_a_small_word(one: Wording, other: Wording) -> bool:
    """All else is the same, as in "up by 5" and "up to 5". But "How do I" is "How can I"."""
    ours = _without_fillers(one)
    theirs = _without_fillers(other)
    changes = [{a, b} for a, b in zip(ours, theirs, strict=False) if a != b]
    return len(ours) == len(theirs) and len(changes) == 1 and changes[0] != {"is", "can"}


def _narrows(one: Wording, other: Wording) -> bool:
    """It is the other with words put in at one place, such as "for children"."""
    keeps_all = other.beyond(one) <= PASSED_OVER
    adds_substance = not one.beyond(other).isdisjoint(one.substance)
    return keeps_all and adds_substance and len(_insertions(one.content, other)) == 1


def _turns_a_preposition(one: Wording, other: Wording) -> bool:
    """As "from Chile" does for "to Chile", and "was bought by Acme" for "bought Acme"."""
    ours = set(_prepositions(one, other))
    theirs = set(_prepositions(other, one))
    governed = {term for _, term in theirs}
    for preposition, term in ours - theirs:
        if preposition == "from" and {("to", term), ("for", term)} & (theirs - ours):
            return True
        if preposition == "by" and term not in governed and one.substance == other.substance:
            return True
    return False


def _swaps_roles(one: Wording, other: Wording) -> bool:
    """What stood just before a word now stands just after it, and another has taken its place.

    A whole clause may move.
    """
    theirs = _sides(other)
    for term, ours in _sides(one).items():
        if their := theirs.get(term):
            has_left = ours.before & their.after - ours.after - their.before
            # A person may come from nowhere, unless the word has no object, as in a passive.
            movers = ours.later | english.PERSONS if ours.after else ours.later
            has_come = movers & their.before - ours.before - their.later
            if has_left and has_come:
                return True
    return False


def _swaps_neighbours(one: Wording, other: Wording) -> bool:
    """As "milk chocolate" does for "chocolate milk". An "of" turns a pair round harmlessly."""
    ours = set(pairwise(t for t in one.terms if t == "of" or t not in PASSED_OVER))
    theirs = set(pairwise(t for t in other.terms if t == "of" or t not in PASSED_OVER))
    swapped = [(a, b) for a, b in ours - theirs if (b, a) in theirs and (b, a) not in ours]
    is_alike = set(_without_fillers(one)) == set(_without_fillers(other))
    return is_alike and any(set(pair) <= set(one.content) for pair in swapped)


def _without_fillers(wording: Wording) -> list[str]:
    return [term for term in wording.terms if term not in PASSED_OVER]


def _sides(wording: Wording) -> dict[str, Sides]:
    """Of each term that can give roles to the phrases beside it."""
    actors = english.PERSONS.union(wording.content)
    terms = [term for term in wording.terms if term in actors or term in PHRASE_ENDS]

    def phrase(run: list[str]) -> set[str]:
        return set(takewhile(actors.__contains__, run))

    return {
        term: Sides(phrase(terms[:at][::-1]), phrase(terms[at + 1 :]), set(terms[at + 1 :]))
        for at, term in enumerate(terms)
        if term in wording.content or term in english.PREPOSITIONS
    }


def _differ_in(group: frozenset[str], one: Wording, other: Wording) -> bool:
    return bool(one.beyond(other) & group and other.beyond(one) & group)


def _clauses_with(term: str, wording: Wording) -> set[str]:
    """Their content."""
    runs = groupby(wording.terms, lambda each: each == STOP or each in english.CLAUSE_OPENERS)
    clauses = (set(run) for _, run in runs)
    return set().union(*(each for each in clauses if term in each)) & set(wording.content)


def _insertions(terms: list[str], other: Wording) -> set[tuple[str, str]]:
    """The places with terms that the other lacks, each as the shared terms on either side."""
    framed = [STOP, *terms, STOP]
    known = {STOP, *other.terms}
    shared = [place for place, term in enumerate(framed) if term in known]
    return {(framed[left], framed[right]) for left, right in pairwise(shared) if right > left + 1}


def _prepositions(wording: Wording, other: Wording) -> Iterator[tuple[str, str]]:
    """Each, with the next term of substance in its sentence that both questions have."""
    shared = set(wording.substance) & set(other.substance)
    preposition = None
    for term in wording.terms:
        if preposition and term in shared:
            yield preposition, term
        if term in english.PREPOSITIONS:
            preposition = term
        elif term in shared or term == STOP:
            preposition = None


GUARDS: dict[str, Callable[[Wording, Wording], bool]] = {
    "essentials": _has_other_essentials,
    "name": _has_another_name,
    "prefix": _negates_a_word,
    "opposite": _has_an_opposite,
    "replaced": _replaces_a_word,
    "small word": _replaces_a_small_word,
    "narrower": _narrows,
    "scope": _negates_elsewhere,
    "preposition": _turns_a_preposition,
    "roles": _swaps_roles,
    "neighbours": _swaps_neighbours,
}
