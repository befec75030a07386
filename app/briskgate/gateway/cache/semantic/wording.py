"""Reduces a question to the terms that decide what it asks."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from snowballstemmer.english_stemmer import EnglishStemmer

from briskgate.gateway.cache.semantic import english

PIECES = re.compile(
    r"""
      (?P<literal>
          "[^"]{1,200}" | `[^`]{1,200}` | (?<!\w)'[^']{1,200}'(?!\w)  # a quotation
        | (?<!\S)--?\w[\w-]*+                                  # an option of a command
        | [-.]?\d(?:[\w.,:/-]*\w)?(?:\s[ap]m\b)?                            # a number or a date
        | \w++(?:[.@/\\:+=?&\#]++\w++)++                         # an address
        | \+\+\w++ | \w++\+\+                                     # as in C++
        | [^\W\d_]*+[\d_]\w*+                                    # an id
        | [^\w\s.,;:!?'"()-] | (?<=\s)-(?=\s*\d) | (?<=\d)!      # a symbol
      )
    | (?P<word>[^\W\d_]++(?:'[^\W\d_]++)?)
    | (?P<stop>[.!?])
    """,
    re.VERBOSE,
)
QUOTES = str.maketrans("‘’“”", "''\"\"")
LITERAL = "="  # starts a term that is compared as it was written
MOST_WORDS = 64  # in a longer text, one sentence can change and hardly move its vector
END_OF_LATIN = "\u0250"
STOP = "."  # the term for the end of a sentence
UNIT = re.compile("[kKmMGT][bBWV]")  # whose case is its meaning
SMALL_WORDS = {"a", "us", "it", "who", "am"}  # which are other words in capitals

_stem: Callable[[str], str] = functools.lru_cache(20_000)(EnglishStemmer().stemWord)


class Wording(NamedTuple):
    terms: list[str]  # in order. A term is a word's stem, or the first of its synonyms
    content: list[str]  # those that are not grammar
    substance: list[str]  # and of those, the ones that are not weak
    names: list[str]  # those that have a capital within a sentence

    @classmethod
    def of(cls, terms: list[str], names: list[str]) -> Self:
        content = [term for term in terms if term not in english.GRAMMAR and term != STOP]
        return cls(terms, content, [term for term in content if term not in _WEAK], names)

    def beyond(self, other: "Wording") -> set[str]:
        """The terms that the other lacks."""
        return set(self.terms).difference(other.terms)


def read_wording(question: str) -> Wording:
    """A question that the guards cannot read is one literal, and so must come again as it was."""
    text = unicodedata.normalize("NFC", question).translate(QUOTES).strip()
    words, names = _read_words(text)
    if _has_passage(text, words):
        return Wording.of([LITERAL + text.rstrip("?")], [])
    if len(words) > MOST_WORDS or not _is_english(words):
        return Wording.of([LITERAL + " ".join(text.casefold().split()).rstrip(" .?。？")], [])
    return Wording.of(list(_with_unspoken(_terms(words), words)), list(map(term_of, names)))


def term_of(word: str) -> str:
    if word in english.FILLERS or word[0] in (LITERAL, STOP):
        return word
    return _PHRASES.get((word,)) or _STEMS.get(_stem(word), _stem(word))


def _read_words(text: str) -> tuple[list[str], list[str]]:
    words: list[str] = []
    names: list[str] = []
    opens_sentence = True
    for match in PIECES.finditer(text):
        piece = match[0]
        word = piece.casefold()
        if match.lastgroup == "literal":
            words.append(LITERAL + piece)
        elif match.lastgroup == "word":
            is_name = piece != word and not (opens_sentence or text.isupper() or word == "i")
            is_other_word = piece.isupper() and word in SMALL_WORDS  # as in "plan A" and "the US"
            if is_name and (is_other_word or UNIT.fullmatch(piece)):
                words.append(LITERAL + piece)
            else:
                words += _expand(word)
                names += _expand(word)[:1] if is_name else []
        else:
            words.append(STOP)
        opens_sentence = match.lastgroup == "stop"
    return words, names


def _expand(word: str) -> list[str]:
    base, mark, ending = word.partition("'")
    if word in english.CONTRACTIONS:
        return english.CONTRACTIONS[word].split()
    if mark + ending in english.ENDINGS:
        return [base, *english.ENDINGS[mark + ending].split()]
    return [word]


def _has_passage(text: str, words: list[str]) -> bool:
    """A colon or a second line often leads to a text that is to be worked on, or to code."""
    return bool(re.search(r":\s|\n|[{}]", text)) or not english.ABOUT_WORDING.isdisjoint(words)


def _is_english(words: list[str]) -> bool:
    is_latin = all(word[0] < END_OF_LATIN for word in words)
    return is_latin and not english.COMMON.isdisjoint(words)


def _terms(words: list[str]) -> Iterator[str]:
    """The longest phrase that starts at each word is one term, or none if it is polite."""
    at = 0
    while at < len(words):
        phrases = (tuple(words[at : at + length]) for length in range(_LONGEST_PHRASE, 1, -1))
        phrase = next((each for each in phrases if each in _PHRASES), None)
        if term := _PHRASES[phrase] if phrase else term_of(words[at]):
            yield term
        at += len(phrase) if phrase else 1


def _with_unspoken(terms: Iterable[str], words: list[str]) -> Iterator[str]:
    """Adds the terms for what English shows by word order, or by a verb's ending."""
    opens_sentence = True
    has_tense = False
    for term in terms:
        is_auxiliary = term in english.TENSES or term in english.MODALS
        if opens_sentence and is_auxiliary:
            yield "how" if term == "can" else "whether"  # "Can I?" is answered by saying how
        opens_sentence = term == STOP or (opens_sentence and term in english.FILLERS)
        has_tense |= is_auxiliary
        yield term
    if not has_tense:
        yield "was" if any(word.endswith("ed") and word != "need" for word in words) else "is"


_PHRASES = {tuple(phrase.split()): "" for group in english.POLITE_PHRASES for phrase in group} | {
    tuple(member.split()): group[0] for group in english.SYNONYMS for member in group
}
_LONGEST_PHRASE = max(map(len, _PHRASES))
# A word of two or three letters has no endings, and is often another word's stem: "us" of "using".
_STEMS = {
    _stem(word): term for (word, *more), term in _PHRASES.items() if not more and len(word) > 2
}
_WEAK = frozenset(map(term_of, english.WEAK))
