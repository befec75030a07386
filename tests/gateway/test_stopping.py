import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from briskgate.gateway.output.stopping import deadline
from briskgate.gateway.output.stopping.checker import StopChecker
from briskgate.gateway.output.stopping.regex import WINDOW, RegexRule
from briskgate.gateway.output.stopping.repetition import RepetitionRule
from briskgate.gateway.output.stopping.sentences import SentenceRule
from briskgate.gateway.output.stopping.sequences import StopSequences


def stream(pieces, *rules):
    cutter, sent = StopChecker(list(rules)), ""
    for piece in pieces:
        text, reason = cutter.feed(piece)
        sent += text
        if reason:
            return sent, reason
    return sent + cutter.finish(), None


@st.composite
def splits(draw, texts):
    text = draw(texts)
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=40)))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


@settings(max_examples=500)
@given(
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    st.lists(st.text("abc", max_size=4)),
)
def test_any_split_stops_where_a_reader_of_single_characters_would(stops, pieces):
    text = "".join(pieces)
    ends = (text[:n] for n in range(len(text) + 1))
    read = next((end for end in ends if end.endswith(tuple(stops))), None)
    if read is None:
        assert stream(pieces, StopSequences(stops)) == (text, None)
    else:
        longest = max((stop for stop in stops if read.endswith(stop)), key=len)
        assert stream(pieces, StopSequences(stops)) == (read.removesuffix(longest), "stop_sequence")


def test_only_a_possible_start_of_a_stop_is_held_back():
    cutter = StopChecker([StopSequences(["blueberry"])])
    assert [cutter.feed("a blue"), cutter.feed("s b")] == [("a ", None), ("blues ", None)]


def test_a_stop_counts_only_if_it_ends_once_stopping_is_allowed():
    cutter = StopChecker([StopSequences(["b", "abc"])])
    assert cutter.feed("b ab", may_stop=False) == ("b ", None)
    assert [cutter.feed(""), cutter.feed("c")] == [("", None), ("", "stop_sequence")]


@pytest.mark.parametrize(
    "marked",
    [
        "One.¦ Two!¦ Three?!¦\nFour",
        "Dr. Lee saw Mrs. Ito, e.g. on Main St. near Mt. Fuji.¦ Then",
        "Pi is 3.14, see example.com or v1.2.3.¦ It costs $5.¦ OK",
        "Steps:\n1. Boil it.¦\n2. Pour.¦\n  a. Slowly\n**10.** Done.¦ Yes",
        "Do this: 1. Boil it.¦ 2. Pour it.¦ Done",
        "Run:\n```python\nx = 1. # One. Two!\n\nprint('Hi. There')\n```\nThat is all.¦ Bye",
        "````\n```\nA. B. See. It\n```\n````\nOut.¦ Yes",
        "Use `a. B` or ``c! D`` here.¦ Yes",
        "你好。¦今天好吗？¦「很好！」¦再见",
        '"Why?" she asked.¦ "Go."¦ (He went.)¦ **Bold.**¦ End',
        "J. K. Rowling met the U.S. Army in the U.S.¦ It rained.¦ So",
        "Pens, ink, etc. are in No. 5, as is Fig. 2.¦ No.¦ Not at 3 p.m. today.¦ So",
        "Well... maybe...¦ Yes.¦ all lower case.¦ still works",
        "It ended in 1945.¦ So did I.¦ Fine",
        "Hello!¦ 🙂 Good",
        "The film 'Dr. No', _Dr. Lee_, 我认识Dr. Lee and Roe v. Wade.¦ Yes",
        "步骤：1. 烧水。¦2. 倒水。¦\n• 1. Boil\n### Tip 1. Sleep\n2.\nRest.¦ Yes",
        "Steps: 1. Boil 2. Pour 3. Drink.¦ I had 2.¦ Good",
        "See:\n\n    a = b. C\n> ```\n> One. Two\n> ```\nor ```py\nOne. Two\n```\nDone.¦ Yes",
    ],
)
def test_sentence_ends(marked):
    text, ends = marked.replace("¦", ""), [match.start() for match in re.finditer("¦", marked)]
    expected = [(marked[:end].replace("¦", ""), "sentences") for end in ends] + [(text, None)]
    assert [stream(text, SentenceRule(n + 1)) for n in range(len(expected))] == expected


@pytest.mark.parametrize(
    ("pattern", "text", "kept"),
    [
        ("a.*z|c", "abcz", "abc"),
        (r"\d+", "is 42", "is 4"),
        (r"\bEND\b", "ENDING BEND END.", "ENDING BEND END"),
        (r"(?m)^\d+$", "a1\n2b\n34\n", "a1\n2b\n34"),
        ("^b", "a" + "b" * 600, None),
        ("🦉é", "a🦉é!", "a🦉é"),
        ("<[^>]*>", f"<{'a' * (WINDOW - 1)}> <{'a' * (WINDOW - 2)}>!", ...),
        ("(a+)+b", "a" * 2000, None),
    ],
)
def test_the_match_that_ends_first_within_the_window(pattern, text, kept):
    expected = (text, None) if kept is None else (text[:-1] if kept is ... else kept, "regex")
    assert stream(text, RegexRule(pattern)) == stream([text], RegexRule(pattern)) == expected


def test_a_match_from_before_stopping_was_allowed_does_not_count():
    cutter = StopChecker([RegexRule("blue")])
    cutter.feed("blue sky", may_stop=False)
    assert [cutter.feed(" and"), cutter.feed(" blues")] == [(" and", None), (" blue", "regex")]


@given(
    st.sampled_from(["ab", "a+b", "b[^a]*c", "a.?c|bb", "^ab"]),
    splits(st.text("abc\n", max_size=30)),
)
def test_regex_agrees_with_python_on_every_prefix(pattern, pieces):
    text = "".join(pieces)
    prefixes = (text[:end] for end in range(len(text) + 1))
    kept = next((prefix for prefix in prefixes if re.search(pattern, prefix)), None)
    assert stream(pieces, RegexRule(pattern)) == ((kept, "regex") if kept else (text, None))


@pytest.mark.parametrize(
    ("text", "most"),
    [
        ("Well. " + "I am sorry that I cannot help you with that today, friend. " * 20, 250),
        ("It was " + "very " * 200, 260),
        ("我不知道你在说什么。" * 50, 180),
        ("".join(f"{n}. Drink plenty of water every single day.\n" for n in range(1, 30)), 400),
        (
            "".join(f"This is the part called {word} of my tale. " for word in "abcdefghij") * 5,
            1200,
        ),
        ("```\n" + "x = x + 1\n" * 400, 1600),
        (f"As [1] says, {' '.join(map(str, range(70)))} in all. " * 100, 3800),
    ],
)
def test_a_loop_is_stopped(text, most):
    kept, reason = stream(text, RepetitionRule())
    assert (reason, len(kept) <= most) == ("repetition", True)


@pytest.mark.parametrize(
    "text",
    [
        "| Name | Value |\n" + "|------------" * 20 + "|\n" + "| none | unknown |\n" * 40,
        "".join(f"{n}. Item number {n} is on the list.\n" for n in range(200)),
        "- Not applicable\n" * 12,
        "```\n" + "print hello world to the screen\n" * 20 + "```",
        "    assert result is not None\n" * 20,
        "[\n" + "  [0, 0, 0, 0, 0, 0, 0, 0],\n" * 30,
        "=" * 200 + "\n",
        "none,none,0\n" * 40,
        "Alice Smith,Sales team,not available\n" * 9,
        "server:\n  name: the default server\n  enabled: yes it is enabled\n" * 4,
        "".join(f"{n} bottles of beer on the wall, take one down. " for n in range(99)),
        "Row, row, row your boat, gently down the stream, merrily, merrily, life is but a dream. "
        * 2,
    ],
)
def test_tables_lists_and_code_are_not_loops(text):
    assert stream(text, RepetitionRule()) == (text, None)


FRAGMENTS = [
    *'.!?。 \n`"a1B',
    ". ",
    "Dr.",
    "U.S.",
    " The",
    "3.14",
    "```\n",
    "\n1. ",
    "END",
    "go on " * 15,
]


@settings(max_examples=600)
@given(
    splits(st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join)),
    st.fixed_dictionaries(
        {},
        optional={
            SentenceRule: st.tuples(st.integers(1, 3)),
            RegexRule: st.tuples(st.sampled_from([r"END\b", r"\. .", "1a|B$", r"(?m)^`+$"])),
            RepetitionRule: st.just(()),
            StopSequences: st.tuples(st.sampled_from([[". The"], ["D\n", "!!"]])),
        },
    ),
)
def test_any_rules_on_any_split_give_what_they_give_on_the_whole(pieces, rules):
    def run(pieces):
        return stream(pieces, *(rule(*arguments) for rule, arguments in rules.items()))

    assert run(pieces) == run(["".join(pieces)]) == run("".join(pieces))


def test_no_rule_keeps_more_than_a_window_of_the_reply():
    def size(value):
        if hasattr(value, "__dict__") and type(value).__module__.startswith("briskgate"):
            return sum(map(size, vars(value).values()))
        if isinstance(value, list):
            return sum(map(size, value))
        return len(value) if isinstance(value, str) else 0

    rules = [SentenceRule(10**6), RegexRule("never"), RepetitionRule(), StopSequences(["never"])]
    cutter = StopChecker([*rules, deadline.DeadlineRule(float("inf"))])
    for n in range(5000):
        assert cutter.feed(f"Line {n} ends. ")[1] is None
    assert size(cutter) < 6000


@pytest.mark.parametrize(
    ("tokens_in_time", "kept"),
    [
        (3, "w w w"),
        (11, "w w w w w w w w w w."),
        (16, "w w w w w w w w w w."),
        (25, ...),
        (29, ...),
    ],
)
def test_a_deadline_ends_at_a_sentence_where_it_can(monkeypatch, tokens_in_time, kept):
    pieces = ["w", *[" w"] * 9, "."] + [*[" w"] * 10, "."] * 5
    rule, now, sent = deadline.DeadlineRule(due=tokens_in_time + 0.5), 0, ""
    monkeypatch.setattr(deadline.time, "perf_counter", lambda: now)
    cutter = StopChecker([rule])
    for now in range(1, tokens_in_time + 1):
        text, reason = cutter.feed(pieces[now - 1])
        sent += text
        if reason:
            break
    else:
        sent += cutter.finish(rule.last_end())
    assert sent == ("".join(pieces[:22]) if kept is ... else kept)
