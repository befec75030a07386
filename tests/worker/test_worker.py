"""A worker on the scripted runner, driven by hand."""

import pytest

from briskgate.engine import sequence
from briskgate.protocol import Generate, Grammar, Load, Sampling, Sibling
from briskgate.runners import constraint
from briskgate.runners.constraint import Grammars
from tests.support import scripted
from tests.support.stepping import new_worker
from tests.support.waiting import eventually

LOAD = Load(
    model="", cache_dir="", threads=1, max_context=None, kv_bytes=0, step_tokens=64, max_batch=8
)


class Panic(BaseException):
    """As a panic in llguidance is."""


@pytest.fixture
def worker(tmp_path):
    runner = scripted.ScriptedRunner(scripted.write_model(tmp_path), LOAD)
    return new_worker(runner, 64, 8, Grammars(tmp_path))


def request(id_, **fields):
    usual = {"prompt": [9] * 640, "max_tokens": 2, "end_tokens": [], "sampling": Sampling()}
    return Generate(id=id_, seed=0, scope="shop", **usual | fields)


def endings(worker, count):
    """By id: "ok", or the kind of its failure."""
    found = {}

    def step():
        frame = worker.step()
        found.update({token.id: "ok" for token in frame.tokens if token.last})
        found.update({failure.id: failure.kind for failure in frame.failures})
        return len(found) == count

    eventually(step)
    return found


def test_the_prompt_of_many_choices_is_hashed_and_computed_once(worker, monkeypatch):
    hashed = []
    chain = sequence.chain
    monkeypatch.setattr(sequence, "chain", lambda *block: hashed.append(1) or chain(*block))
    worker.start(request(0))
    worker.stop(0)
    for id_ in range(1, 17):
        worker.start_sibling(Sibling(id_, seed=id_, start_by=None))
    assert set(endings(worker, 16).values()) == {"ok"}
    assert len(hashed) == 640 // scripted.BLOCK
    assert worker.step().counters.computed_tokens < 2 * 640


@pytest.mark.parametrize("method", ["__init__", "deep_copy", "compute_bitmask", "consume_token"])
def test_a_panic_in_a_grammar_fails_that_request_alone(worker, monkeypatch, method):
    def panic(*_, **__):
        raise Panic

    class Matcher:
        def __init__(self, *arguments, **options):
            self._real = real(*arguments, **options)

        def deep_copy(self):
            return self

        def __getattr__(self, name):
            return getattr(self._real, name)

    real = constraint.LLMatcher
    with monkeypatch.context() as patch:
        patch.setattr(constraint, "LLMatcher", Matcher)
        patch.setattr(Matcher, method, panic, raising=False)
        worker.start(request(0, prompt=[9], grammar=Grammar('start: "ab"')))
        worker.start(request(1, prompt=[9]))
        assert endings(worker, 2) == {0: "fault", 1: "ok"}
    worker.start(request(2, prompt=[9], grammar=Grammar('start: "ab"')))
    assert endings(worker, 1) == {2: "ok"}
