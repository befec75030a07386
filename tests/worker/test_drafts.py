"""A worker with each source of guesses, on the real kernels. No reply may differ by a bit."""

import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from briskgate.protocol import Generate, Grammar, Sampling
from briskgate.runners.constraint import Grammars
from tests.support.families import write_family
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import VOCAB, edit_config, load_runner, random_tokens, write_model

PROMPTS = [random_tokens(50, 1), random_tokens(9, 2), random_tokens(31, 3)]
FEW_TOKENS = dict.fromkeys(range(40, 43), 50.0)  # among which a random model often repeats itself
SAMPLINGS = {
    "greedy": Sampling(logprobs=2),
    "sampled": Sampling(temperature=0.4, top_p=0.95, logprobs=2),
    "penalized": Sampling(
        temperature=0.3, frequency_penalty=0.3, repetition_penalty=1.2, logprobs=0
    ),
}


pytestmark = pytest.mark.usefixtures("fixed_costs")


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("served"), request.param)


@pytest.fixture(scope="module")
def served(folder, cache_dir):
    return load_runner(folder, cache_dir)


@pytest.fixture(scope="module")
def sibling(folder, cache_dir):
    """The same model at 4bit, which is often right and often wrong."""
    return load_runner(folder, cache_dir, quantization="4bit")


class Watched:
    def __init__(self, runner):
        self.facts = runner.facts
        self.batches = []
        self._runner = runner

    def forward(self, batch):
        self.batches.append(batch)
        return self._runner.forward(batch)

    @property
    def rows(self):
        return sum(len(span.tokens) for batch in self.batches for span in batch.spans)


class Run:
    """A speculating worker, and its guesses by source."""

    def __init__(self, served, draft=None, **settings):
        self.served = Watched(served)
        self.draft = draft and Watched(draft)
        settings = {"speculation": True, "reply_index_bytes": 2**20} | settings
        self.worker = new_worker(self.served, 64, 32, draft_runner=self.draft, **settings)
        if draft:
            self.worker._drafter._model.cost.share = 0.1

    def generate(self, *jobs, gap=0):
        self.proposed = Counter()
        self.accepted = Counter()
        arrivals = [(index * gap, fields) for index, fields in enumerate(jobs)]
        return generate(self.worker, *arrivals, on_frame=self._count)[0]

    def _count(self, frame):
        for source, (proposed, accepted) in frame.drafts.items():
            self.proposed[source] += proposed
            self.accepted[source] += accepted


def job(prompt, sampling=SAMPLINGS["greedy"], **fields):
    return {"prompt": prompt, "seed": 7, "max_tokens": 80, "sampling": sampling} | fields


def plain(runner, fields, grammars=None):
    return generate(new_worker(runner, 64, 8, grammars), (0, fields))[0][0]


def ids(reply):
    return [token for token, _ in reply]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_draft_model(served, sibling, sampling):
    jobs = [job(prompt, SAMPLINGS[sampling]) for prompt in PROMPTS]
    expected = [plain(served, fields) for fields in jobs]
    run = Run(served, sibling)
    assert run.generate(*jobs, gap=25) == expected
    assert 40 < run.accepted["model"] < run.proposed["model"]
    assert any(batch.forks for batch in run.served.batches)
    assert run.worker.step().counters.kv_blocks_used == 0
    assert run.worker._drafter._model.runner.pool.used == 0

    reread = job(PROMPTS[1] + ids(expected[1]))  # on the KV that the drafts left
    replies, cached = generate(run.worker, (0, reread))
    reusable = len(reread["prompt"]) - 1
    reusable -= reusable % 16 if served.facts.state_blocks else 0
    assert (replies, cached) == ([plain(served, reread)], [reusable])


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_the_context(served, temperature):
    sampling = Sampling(temperature=temperature, logit_bias=FEW_TOKENS, logprobs=1)
    jobs = [job(prompt, sampling, max_tokens=200) for prompt in PROMPTS[:2]]
    run = Run(served)
    assert run.generate(*jobs, gap=9) == [plain(served, fields) for fields in jobs]
    assert 30 < run.accepted["context"] < run.proposed["context"]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_prediction(served, sampling):
    fields = job(PROMPTS[0], SAMPLINGS[sampling])
    expected = plain(served, fields)
    prediction = ids(expected)
    prediction[30:33] = [5]
    run = Run(served)
    assert run.generate(fields | {"prediction": prediction}) == [expected]
    assert run.accepted["prediction"] > 40


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_earlier_replies_of_the_same_scope_until_they_are_forgotten(served, sampling):
    fields = job(PROMPTS[0], SAMPLINGS[sampling])
    expected = plain(served, fields)
    run = Run(served)

    def gains(scope, may_store):
        assert run.generate(fields | {"scope": scope, "may_store": may_store}) == [expected]
        return run.accepted["replies"] > 30

    assert [gains("a:m", may_store) for may_store in (False, True, False)] == [False, False, True]
    assert [gains("b:m", True), gains("b:m", True)] == [False, True]
    run.worker.forget("a:*")
    assert [gains("a:m", False), gains("b:m", False)] == [False, True]


@pytest.mark.parametrize("sampling", ["greedy", "sampled"])
@pytest.mark.parametrize("trigger", ["", "e"])
def test_a_grammar_steers_the_draft_too(served, sibling, folder, sampling, trigger):
    grammars = Grammars(folder)
    lark = 'start: (/[a-d]{2}/ "-" /[0-9]/ ";"){12}'
    grammars.compiled[""][lark] = grammars.compile(lark)
    opening = {"resumed": grammars.tokenizer.tokenize_str(trigger)}
    fields = job(PROMPTS[0], SAMPLINGS[sampling], grammar=Grammar(lark, tuple(trigger)), **opening)
    expected = plain(served, fields, grammars)
    run = Run(served, sibling, grammars=grammars)
    wrong = {"prediction": random_tokens(60)}  # which the grammar forbids
    assert run.generate(fields | wrong) == [expected]
    assert len(expected) == 60
    assert run.accepted.total() > 30


def test_an_end_token_within_a_right_draft_ends_the_reply_there(served):
    whole = ids(plain(served, job(PROMPTS[0])))
    for end in whole[2:12]:
        (reply,) = Run(served).generate(job(PROMPTS[0], end_tokens=[end], prediction=whole))
        assert ids(reply) == whole[: whole.index(end) + 1]


def test_preemption_in_both_pools(folder, cache_dir, served, sibling):
    block = served.facts.kv_bytes // served.facts.kv_blocks
    states = 6 * served.facts.state_blocks
    small = load_runner(folder, cache_dir, kv_bytes=(17 + states) * block)
    small_sibling = load_runner(
        folder, cache_dir, kv_bytes=(9 + states) * block, quantization="4bit"
    )
    jobs = [job(random_tokens(20 + 3 * n, n), SAMPLINGS["sampled"]) for n in range(8)]
    run = Run(small, small_sibling)
    assert run.generate(*jobs) == [plain(served, fields) for fields in jobs]
    counters = run.worker.step().counters
    assert (counters.preemptions > 0, counters.kv_blocks_used) == (True, 0)
    assert run.accepted["model"] > 0


def test_a_reply_goes_on_from_a_worker_that_died(served, sibling):
    fields = job(PROMPTS[0], SAMPLINGS["penalized"])
    expected = plain(served, fields)
    run = Run(served, sibling)
    assert run.generate(fields | {"resumed": ids(expected[:23])}) == [expected[23:]]
    assert run.accepted["model"] > 10


def test_the_draft_waits_for_first_tokens_and_for_mail_and_reuses_its_prefix(served, sibling):
    run = Run(served, sibling)
    run.worker.start(Generate(id=9, end_tokens=[], **job(random_tokens(150))))
    while not run.worker.step().tokens:
        pass
    run.worker.step(has_mail=lambda: True)
    assert not run.draft.batches
    while not run.worker.is_idle:
        run.worker.step()
    assert run.draft.batches[0].spans[0].start == 0
    run.draft.batches.clear()
    run.generate(job([*random_tokens(150), 5]))
    assert run.draft.batches[0].spans[0].start == 144


def test_guessing_backs_off_in_a_full_batch(served, sibling):
    run = Run(served, sibling)
    run.generate(*(job([5 + n], max_tokens=30) for n in range(24)))
    assert run.draft.rows == 0
    run.generate(job([5], max_tokens=30))
    assert run.draft.rows > 20


def test_a_draft_that_misses_is_soon_left_alone(served, tmp_path, cache_dir):
    run = Run(served, load_runner(write_model(tmp_path, seed=5), cache_dir))
    fields = job(PROMPTS[1], Sampling(temperature=0.01, frequency_penalty=2), max_tokens=240)
    run.generate(fields)
    run.draft.batches.clear()
    assert run.generate(fields) == [plain(served, fields)]
    assert len(run.draft.batches) < 240 / 4


@pytest.mark.parametrize("padding", [-20, 19])
def test_a_draft_whose_vocabulary_is_padded_otherwise(folder, served, tmp_path, cache_dir, padding):
    file = shutil.copytree(folder, tmp_path, dirs_exist_ok=True) / "model.safetensors"
    tensors = load_file(file)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = torch.cat([tensors[name], 9 * tensors[name]])[: VOCAB + padding]
    save_file(tensors, file)
    edit_config(tmp_path, vocab_size=VOCAB + padding)
    unrepeated = Sampling(logit_bias=dict.fromkeys(range(5, 200), 50.0), frequency_penalty=2)
    fields = job([VOCAB - 1, *range(100, 160)], unrepeated)
    run = Run(served, load_runner(tmp_path, cache_dir))
    assert run.generate(fields) == [plain(served, fields)]
    assert run.accepted["model"] > 20
