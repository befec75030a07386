"""The head's coarse copy, and a draft's cut head, which may leave out only what does not matter."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from briskgate.engine.batch import Batch, Span
from briskgate.protocol import Generate, Sampling
from briskgate.runners.cpu.rounding import pack_matrix, unpack_matrix
from briskgate.runners.sampling import Sampler
from briskgate.worker.drafts.confidence import BAND, Record
from tests.support.families import write_family
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import load_runner, random_tokens

VOCAB = 20_011


@pytest.fixture(scope="module", params=["llama", "gemma4 unified"])
def folder(request, tmp_path_factory):
    """Tokens differ in length and share a direction, as trained ones do. Gemma caps its logits."""
    folder = write_family(tmp_path_factory.mktemp("wide"), request.param, vocab_size=VOCAB)
    rng = np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    name = "lm_head.weight" if "lm_head.weight" in tensors else "model.embed_tokens.weight"
    head = rng.normal(0, 0.02, tensors[name].shape) * rng.lognormal(0, 0.7, (VOCAB, 1))
    tensors[name] = (head + rng.normal(0, 0.05, head.shape[1])).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def logits(runner, tokens, **options):
    return runner.forward(Batch([Span(tokens, 0, list(range(8)), len(tokens))], **options)).copy()


@pytest.mark.parametrize("wanted", [1, 20])
def test_the_best_logits_are_the_whole_heads_to_the_bit(folder, cache_dir, wanted):
    runner = load_runner(folder, cache_dir)
    whole = logits(runner, random_tokens(100))
    found = logits(runner, random_tokens(100), top_logits=wanted)
    bar = np.sort(whole)[:, [-wanted]]
    is_left_out = found != whole
    assert is_left_out.mean() > 0.5
    assert (whole < bar)[is_left_out].all()
    assert (found < whole)[is_left_out].all()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=3, top_k=5, top_p=0.9, min_p=0.01),
        Sampling(temperature=3),
        Sampling(logprobs=3),
        Sampling(frequency_penalty=2),
        Sampling(logit_bias={77: 100}),
    ],
)
def test_replies_are_those_of_the_whole_head(folder, cache_dir, sampling):
    fields = {"seed": 3, "max_tokens": 30, "prompt": random_tokens(20)}
    jobs = (0, fields | {"sampling": sampling}), (10, fields | {"sampling": Sampling()})
    runners = [load_runner(folder, cache_dir, is_draft=is_draft) for is_draft in (False, True)]
    assert ["shortlist" in runner.facts.weight_types for runner in runners] == [True, False]
    screened, whole = (generate(new_worker(runner, 64, 8), *jobs) for runner in runners)
    assert screened == whole
    assert runners[0]._network._shortlist._shares[1] > 0


def test_it_sits_out_while_most_tokens_survive_and_then_tries_again(folder, cache_dir):
    runner = load_runner(folder, cache_dir)
    tokens = random_tokens(6)
    whole = logits(runner, tokens)
    was_used = [(logits(runner, tokens, top_logits=128) != whole).any() for _ in range(120)]
    assert was_used[0]
    assert 0 < sum(was_used[20:]) < 20


def test_logits_that_are_not_finite_still_show(folder, cache_dir):
    runner = load_runner(folder, cache_dir)
    runner.write_block(0, memoryview(b"\xff" * (runner.facts.kv_bytes // runner.facts.kv_blocks)))
    assert np.isnan(runner.forward(Batch([Span([5], 9, [0], 1)], top_logits=1))).all()


def test_packed_weights_unpack():
    matrix = np.random.default_rng(0).integers(-127, 128, (32, 128)).astype(np.float32)
    matrix[:, ::64] = 127
    assert np.array_equal(unpack_matrix(pack_matrix(matrix)), matrix)


def test_a_cut_head_gives_the_first_logits(folder, cache_dir):
    runner = load_runner(folder, cache_dir)
    cut = logits(runner, random_tokens(7), vocab_size=BAND)
    assert np.array_equal(cut, logits(runner, random_tokens(7))[:, :BAND])


def test_a_drafts_vocabulary_follows_the_replies():
    record = Record(250_000)
    assert record.likely_tokens == 250_000
    rng = np.random.default_rng(0)
    for token in rng.integers(0, 3 * BAND, 2000):
        record.note(None, 249_999 if token % 100 == 0 else token)  # as a reply's end is
    assert record.likely_tokens == 3 * BAND
    sampler = Sampler(
        Generate(id=0, prompt=[], max_tokens=9, end_tokens=[], seed=0, sampling=Sampling())
    )
    assert record.guesses(sampler, np.arange(250_000, dtype=np.float32))[0].token == 3 * BAND - 1
    for token in rng.integers(12 * BAND, 18 * BAND, 500):  # another language
        record.note(None, token)
    assert record.likely_tokens == 18 * BAND
