"""`early_stop.sentences`: end with the Nth sentence."""

import re
from collections.abc import Iterator

from briskgate.gateway.output.stopping.checker import Cut
from briskgate.gateway.output.stopping.markdown import CodeTracker

SPACELESS_MARKS = "。！？｡"
MARKS = ".!?…؟।" + SPACELESS_MARKS
CLOSERS = "\"'”’»)]*_」』）】》"
LOOK_BEHIND = 24  # characters
LOOK_AHEAD = 64

AFTER = re.compile(rf"([{MARKS}]+)([{re.escape(CLOSERS)}]*)(\s*)(\w*)(.?)", re.DOTALL)
LAST_WORD = re.compile(r"(?:[A-Za-zÀ-ɏ]+\.)*[0-9A-Za-zÀ-ɏ]*$")
LINE_MARKER = re.compile(
    r"\n[\s#*>•+-]*(?:(?:Step|Tip|Part) )?(?:(\d{1,3})(?:\.\d+)*|[a-zA-Z]|[ivx]+|[IVX]+)$"
)
INLINE_MARKER = re.compile(r"([:：] ?|[ 。；，])(\d\d?)$")
INITIALS = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]|[A-HJ-Z]")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


NEVER_LAST = _words(
    "Mr Mrs Ms Mx Dr Prof Rev Hon Capt Col Gen Lt Sgt Gov Sen Rep Mt e.g E.g i.e I.e v vs cf viz"
)
BEFORE_NUMBERS = _words(
    "no nos fig figs eq vol ch sec art p pp ca c approx jan feb mar apr aug sep sept oct nov dec"
)
SOMETIMES_LAST = _words(
    "etc Inc Ltd Co Corp Jr Sr St Ave Blvd Rd al "
    "approx Bros Dept dept min mins hr hrs est incl ft lb lbs oz tbsp tsp"
)
OPENERS = _words(
    "A An The I It He She We You They This That These Those There Then But And So If In On At For "
    "As When What Why How However Also After Before My Our Your His Her Its Their Some Many Please"
)


class SentenceEnds:
    """Reads a character at a time, and looks a bounded way behind and ahead."""

    def __init__(self) -> None:
        self.length = 0
        self._code = CodeTracker()
        self._recent = "\n"
        self._before = "\n"
        self._after = ""  # from a mark that may end a sentence
        self._is_marker = False
        self._next_number: int | None = None  # of a list on this line

    @property
    def held(self) -> int:
        """The characters read past an end that is not yet certain."""
        return len(self._after) - match.end(2) if (match := AFTER.match(self._after)) else 0

    def feed(self, piece: str) -> Iterator[int]:
        """The ends that become certain. At each, `length` is what it took to know."""
        for char in piece:
            self.length += 1
            if self._after:
                self._after += char
                if (verdict := _is_end(self._before, self._after, self._is_marker)) is not None:
                    if verdict:
                        yield self.length - self.held
                    self._after = ""
            self._code.add(char)
            may_end = char in MARKS and not self._after and not self._code.is_in_code
            if may_end and not (char == "." and self._is_line_marker()):
                self._before = self._recent
                self._after = char
                self._is_marker = char == "." and self._is_inline_marker()
            if char == "\n":
                self._next_number = None
            self._recent = self._recent[-LOOK_BEHIND:] + char

    @property
    def is_in_doubt(self) -> bool:
        """It has just read "3.", which could go on as a number or a list."""
        return self._after == "." and self._before[-1].isdigit()

    def _is_line_marker(self) -> bool:
        if (match := LINE_MARKER.search(self._recent)) and match[1]:
            self._next_number = int(match[1]) + 1
        return bool(match)

    def _is_inline_marker(self) -> bool:
        """As in "Steps: 1. Boil 2. Pour"."""
        if not (match := INLINE_MARKER.search(self._recent)):
            return False
        number = int(match[2])
        is_marker = number == self._next_number or (number == 1 and match[1][0] in ":：")
        self._next_number = number + 1 if is_marker else self._next_number
        return is_marker


class SentenceRule:
    def __init__(self, count: int) -> None:
        self._ends = SentenceEnds()
        self._left = count

    @property
    def held(self) -> int:
        return self._ends.held if self._left <= 1 else 0

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        for end in self._ends.feed(piece):
            self._left -= 1
            if self._left <= 0 and may_stop:
                return Cut(self._ends.length, end, "sentences")
        return None


def _is_end(before: str, after: str, is_list_marker: bool) -> bool | None:
    """None until enough has come after."""
    if len(after) > LOOK_AHEAD or not (match := AFTER.match(after)):
        return False
    marks, closers, space, word, beyond = match.groups()
    if not (space or word or beyond):
        return None
    if marks[-1] in SPACELESS_MARKS:
        return True
    if not space or not before.rpartition("\n")[2].strip():  # 3.14, or a line that opens with ...
        return False

    last = found[0] if marks == "." and (found := LAST_WORD.search(before)) else ""
    if "\n" in space:
        return last not in NEVER_LAST
    if last in NEVER_LAST or is_list_marker:
        return False
    if not (word or beyond):
        return None
    if last.lower() in BEFORE_NUMBERS and word[:1].isdigit():
        return False
    if last in SOMETIMES_LAST or INITIALS.fullmatch(last):  # "the U.S. Army", "the U.S. It is"
        return word in OPENERS and beyond != "." if beyond else None
    is_quoted_or_trailing = closers or marks.endswith(("..", "…"))  # '"Why?" she asked'
    return not (is_quoted_or_trailing and word[:1].islower())
