"""A regex, a list of choices or a grammar that a request brings, as Lark."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from briskgate.errors import InvalidRequestError, first_line
from briskgate.gateway.prompt.structure.lark import text
from briskgate.gateway.request import GivenGrammar

GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# A string, a class of characters, a comment or a name. An unclosed one matches, to stay linear.
GBNF_WORD = re.compile(r'"(?:[^"\\]|\\.)*+"?|\[(?:[^]\\]|\\.)*+]?|#.*|[\w-]+')


def as_lark(grammar: GivenGrammar, param: str) -> str:
    source = json.loads(grammar.source)
    if grammar.kind == "regex":
        return f"start: /{regex_to_lark(source)}/"
    if grammar.kind == "choice":
        return f"start: {' | '.join(map(text, source))}"
    if not GBNF_RULE.search(source):
        return str(source)
    try:
        return gbnf_to_lark(GBNF_WORD.sub(_without_start, source))
    except Exception as error:  # the converter raises plain exceptions
        raise InvalidRequestError(
            f"{param}: the grammar is not valid GBNF: {first_line(error)}", param=param
        ) from None


def _without_start(word: re.Match[str]) -> str:
    """The converter gives this name to the root, and refuses a rule that already has it."""
    return "given-start" if word[0] == "start" else word[0]
