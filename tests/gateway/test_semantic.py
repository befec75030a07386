"""The guards and the index of the semantic cache, which need no model."""

import csv
import json
import math
import random
import struct
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from briskgate.bench.replay import Hit, Labelled
from briskgate.bench.replay_report import ReplayReport
from briskgate.gateway.cache.semantic.guards import objection
from briskgate.gateway.cache.semantic.index import QuestionIndex, tags_of
from briskgate.gateway.cache.semantic.question import Question, rank_matches
from briskgate.gateway.cache.semantic.wording import read_wording
from briskgate.gateway.cache.vectors import OVERHEAD_BYTES, VectorCache
from briskgate.gateway.pooling import Embedding
from tests.support.server import ROOT

with (ROOT / "benchmarks/near_opposites.csv").open(encoding="utf-8") as file:
    NEAR_OPPOSITES = list(csv.DictReader(file))


def objects(one, other):
    return objection(read_wording(one), read_wording(other))


def question(text, *values, context=""):
    return Question.of(context, read_wording(text), "", struct.pack(f"<{len(values)}f", *values))


def test_the_guards_stop_every_near_opposite_whatever_its_cosine():
    assert len(NEAR_OPPOSITES) > 100
    assert [row for row in NEAR_OPPOSITES if not objects(row["question"], row["other"])] == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("How do I reset my password", "how can I reset my password?"),
        ("I can’t log in", "Hi, I am unable to sign in. Please help!"),
        ("What is the capital of France?", "What's France's capital?"),
        ("Where is order A1234?", "Can you tell me where order A1234 is?"),
        ("If it rains, is the match cancelled?", "Is the match cancelled if it rains?"),
        ("I paid by card and was charged a fee", "I was charged a fee when I paid by card"),
        ("Is there a limit on a gift card?", "Do gift cards have a limit?"),
        ("Wie spät ist es?", "wie  spät ist es"),
    ],
)
def test_the_guards_pass_rewordings(one, other):
    assert objects(one, other) is None


@given(st.text("aAiI nots'\".?-=1@\nßİ", max_size=40), st.text(max_size=40))
def test_any_text_is_the_same_as_itself_and_order_does_not_matter(one, other):
    assert objects(one, one) is None
    assert bool(objects(one, other)) == bool(objects(other, one))


def test_a_short_or_crowded_question_must_be_nearer_than_the_threshold():
    def objection_at(cosine, crowding, text, opening="Hi, "):
        earlier = {"key": question(opening + text, cosine, math.sqrt(1 - cosine**2))}
        (match,) = rank_matches(question(text, 1, 0), earlier, 0.85, crowding)
        return match.objection

    short = "has the parcel come"
    long = "how long does a parcel take to reach the islands by sea in a storm in winter"
    assert objection_at(0.88, 0.002, short) is None
    assert objection_at(0.88, 0.02, short) == "crowded"
    assert objection_at(0.88, 0.02, long) is None
    assert objection_at(0.88, 0.2, long) == "crowded"
    assert objection_at(0.97, 1, short) is None
    assert objection_at(0.88, 1, "Wie spät ist es?", "") is None


def test_only_neighbours_in_its_own_context_crowd_a_question():
    draw = random.Random(0)
    centre = [draw.gauss(0, 1) for _ in range(128)]

    def around(noise, context=""):
        values = [value + draw.gauss(0, noise) for value in centre]
        return question("Where is my order?", *values, context=context)

    index = QuestionIndex(math.inf, math.inf)
    asked = around(0)
    for number in range(300):
        index.add(f"far{number}", around(100))
    alone = index.crowding(asked)
    for number in range(100):
        index.add(f"other{number}", around(0.5, "another tenant"))
    assert index.crowding(asked) == alone < 0.01
    for number in range(100):
        index.add(f"near{number}", around(0.5))
    assert index.crowding(asked) == pytest.approx(0.2, abs=0.01)
    for number in range(100):
        index.discard(f"near{number}")
    assert index.crowding(asked) == alone


def test_replay_recommends_no_threshold_that_may_only_have_been_lucky():
    def hits(right, wrong):
        asked = Labelled("", "a")
        return [Hit(asked, Labelled("", label), 1) for label in "a" * right + "b" * wrong]

    report = ReplayReport({0.8: hits(488, 12), 0.9: hits(297, 3), 0.95: []}, 3000, 0.03)
    found = json.loads(report.json({}))
    bounds = [row["wrong_bound"] for row in found["thresholds"]]
    assert bounds == pytest.approx([0.0415, 0.029, None], abs=1e-4)
    assert found["recommended"] == 0.9
    assert "No threshold" in ReplayReport({0.9: hits(40, 0)}, 3000, 0.03).text()


def test_the_index_keeps_to_its_context_budget_and_time():
    def related(index, text, context=""):
        return [entry.key for entry in index.related(tags_of(context, read_wording(text)))]

    index = QuestionIndex(2000, 1000)
    for number in range(100):
        index.add(f"key{number}", question(f"Where is my order {number}?", 1, 0))
    assert 5 < len(index) < 50
    assert related(index, "Where is the order 99") == ["key99"]
    assert related(index, "Where is the order 99", "other") == related(index, "order 0") == []

    brief = QuestionIndex(math.inf, 0.001)
    brief.add("key", question("Where is my order?", 1, 0))
    time.sleep(0.002)
    brief.discard_expired(10)
    assert related(brief, "Where is my order?") == []


def test_a_bulk_job_evicts_only_its_own_tenants_vectors():
    vector = Embedding(b"1234", 1)
    cache = VectorCache(10 * (4 + OVERHEAD_BYTES), 1000)
    cache.put("small", {"a": vector, "b": vector})
    cache.put("bulk", dict.fromkeys(map(str, range(100)), vector))
    assert cache.get("small", "a") == vector
    assert [key for key in range(100) if cache.get("bulk", str(key))] == list(range(92, 100))
