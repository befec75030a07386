"""The guards and the index of the semantic cache, which need no model."""

import csv
import math
import struct
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
        ("What is the capital of France?", "What's France's capital city?"),
        ("Where is order A1234?", "Can you tell me where order A1234 is?"),
        ("If it rains, is the match cancelled?", "Is the match cancelled if it rains?"),
        ("Wie spät ist es?", "wie  spät ist es"),
    ],
)
def test_the_guards_pass_rewordings(one, other):
    assert objects(one, other) is None


@given(st.text("aAiI nots'\".?-=1@\nßİ", max_size=40), st.text(max_size=40))
def test_any_text_is_the_same_as_itself_and_order_does_not_matter(one, other):
    assert objects(one, one) is None
    assert bool(objects(one, other)) == bool(objects(other, one))


def test_a_doubtful_pair_must_be_nearer_than_the_threshold():
    def objection_at(cosine, text):
        earlier = {"key": question(text, cosine, math.sqrt(1 - cosine**2))}
        (match,) = rank_matches(question(text, 1, 0), earlier, 0.9)
        return match.objection

    assert objection_at(0.91, "How long does a parcel take to reach the islands by sea?") is None
    assert objection_at(0.91, "My parcel has not come") == "doubt"
    assert objection_at(0.97, "My parcel has not come") is None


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
