"""Rules out pairs of questions that an encoder finds alike, and that need different answers.

An encoder barely tells a word from its opposite, and no list has every opposite. But one who asks
something else changes a word and keeps the rest, while one who rewords changes much. So a change of
one word, or in one place, is taken to matter whatever the word is, unless it is a known synonym.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, groupby, pairwise

from briskgate.gateway.cache.semantic import english
from briskgate.gateway.cache.semantic.wording import LITERAL, STOP, Wording, term_of

DECISIVE = frozenset(map(term_of, english.DECISIVE))
OPPOSITES = [frozenset(map(term_of, group)) for group in english.OPPOSITES]
PASSED_OVER = english.FILLERS | {STOP}
SHORT_QUESTION = 9  # terms. With fewer, each counts for more than a cosine shows
WEAK_PIVOTS = {STOP, "my", "the", "i", "and", "or"}  # they give the terms beside them no roles


def essentials(wording: Wording) -> list[str]:
    """What must be the same: numbers, addresses, ids and symbols in their order, and negations."""
    literals = [term for term in wording.terms if term[0] == LITERAL]
    return literals + sorted(DECISIVE.intersection(wording.terms))


def objection(one: Wording, other: Wording) -> str | None:
    """The name of the first guard that finds the questions different."""
    found = (name for name, guard in GUARDS.items() if guard(one, other) or guard(other, one))
    return next(found, None)


def count_doubts(one: Wording, other: Wording) -> int:
    """Of the signs, short of an objection, that a cosine overstates how alike they are."""
    is_short = min(len(one.terms), len(other.terms)) < SHORT_QUESTION
    return is_short + ("not" in one.terms) + _differ_in(english.TENSES, one, other)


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
    ours, theirs = ([t for t in each.terms if t not in PASSED_OVER] for each in (one, other))
    changes = [{a, b} for a, b in zip(ours, theirs, strict=False) if a != b]
    return len(ours) == len(theirs) and len(changes) == 1 and changes[0] != {"is", "can"}


def _narrows(one: Wording, other: Wording) -> bool:
    """It is the other with words put in at one place, such as "for children"."""
    keeps_all = other.beyond(one) <= PASSED_OVER
    keeps_order = [term for term in one.content if term in other.content] == other.content
    adds_substance = not one.beyond(other).isdisjoint(one.substance)
    return (
        keeps_all and keeps_order and adds_substance and len(_insertions(one.content, other)) == 1
    )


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
    """Two terms change places around the same word. A whole clause may move."""
    persons = {t for t in english.PERSONS if one.terms.count(t) == other.terms.count(t) == 1}
    roles = set(one.content) & set(other.content) | persons
    theirs = {term: other.terms.index(term) for term in roles}
    ours = sorted((one.terms.index(term), term) for term in roles)
    for (start, first), (stop, second) in combinations(ours, 2):
        other_between = other.terms[theirs[second] + 1 : theirs[first]]
        if other_between and set(other_between) & set(one.terms[start + 1 : stop]) - WEAK_PIVOTS:
            return True
    return False


def _swaps_neighbours(one: Wording, other: Wording) -> bool:
    """As "milk chocolate" does for "chocolate milk"."""
    ours = set(pairwise(one.terms))
    theirs = set(pairwise(other.terms))
    swapped = [(a, b) for a, b in ours - theirs if (b, a) in theirs and (b, a) not in ours]
    is_alike = set(one.terms) - PASSED_OVER == set(other.terms) - PASSED_OVER
    return is_alike and any(set(pair) <= set(one.content) for pair in swapped)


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
