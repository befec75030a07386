"""A checkpoint's own MTP head: its logits against NumPy's, and replies with and without it."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from briskgate.engine.batch import Batch, Span
from briskgate.errors import StartupError
from briskgate.protocol import Generate, Sampling
from tests.support.families import write_family
from tests.support.mtp import ReferenceMtp, add_mtp
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import (
    VOCAB,
    all_logits,
    last_state,
    load_runner,
    random_tokens,
    reference_model,
)

pytestmark = pytest.mark.usefixtures("fixed_costs")
FEW_TOKENS = dict.fromkeys(range(40, 42), 50.0)  # so that even a random head is often right


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe"])
def folder(request, tmp_path_factory):
    return add_mtp(write_family(tmp_path_factory.mktemp("mtp"), request.param))


@pytest.fixture(scope="module")
def drafting(folder, cache_dir):
    return load_runner(folder, cache_dir, speculation=True)


def expected_logits(folder, tokens, drafted):
    """After the tokens, and then after each of those drafted."""
    with torch.no_grad():
        outputs = reference_model(folder).model(torch.tensor([tokens[:-1]]), use_cache=False)
    hidden = outputs.last_hidden_state[0].numpy()
    found = []
    for count in range(len(drafted) + 1):
        logits, own = ReferenceMtp(folder)(hidden, tokens[1:] + drafted[:count])
        hidden = np.vstack([hidden, own[-1]])
        found.append(logits[-1])
    return np.array(found)


def assert_close(found, expected):
    assert np.sqrt(np.mean((np.array(found) - expected) ** 2)) < 0.01 * expected.std()


@pytest.mark.parametrize("length", [2, 31])
def test_its_logits_are_numpys_along_a_chain(folder, drafting, length):
    tokens = random_tokens(length)
    drafted = [7, 99, 250]
    state = last_state(drafting)
    for start in range(0, length - 1, 13):
        chunk = tokens[:-1][start : start + 13]
        drafting.forward(Batch([Span(chunk, start, [0, 1, 2], 0, state)]))
    hidden = drafting.last_hidden(state)[None]
    found = []
    for position, token in enumerate([tokens[-1], *drafted], start=length - 1):
        logits, hidden = drafting.draft(Batch([Span([token], position, [0, 1, 2], 1)]), hidden)
        found.append(logits[0].copy())
    assert_close(found, expected_logits(folder, tokens, drafted))


def test_it_drafts_from_a_cached_prompt_and_after_other_sources(folder, drafting):
    worker = new_worker(drafting, 64, 8, speculation=True)
    prompts = [random_tokens(46), random_tokens(20, 1)]
    generate(
        worker, (0, {"prompt": prompts[0], "seed": 0, "max_tokens": 1, "sampling": Sampling()})
    )
    for id_, prompt in enumerate(prompts):
        fields = {"prompt": prompt, "seed": 0, "max_tokens": 9, "sampling": Sampling()}
        worker.start(Generate(id=id_, end_tokens=[], **fields))
    assert sorted(token.cached_tokens for token in worker.step().tokens) == [0, 32]
    chains = dict(zip(worker._scheduler.running, ([7, 8, 9], [5]), strict=True))
    head = worker._drafter._model.runner
    head.run({sequence: [] for sequence in chains}, 64, VOCAB)
    rows, logits = head.run(chains, 64, VOCAB)
    assert rows == 4
    for sequence, chain in chains.items():
        assert_close(logits[sequence], expected_logits(folder, sequence.tokens, chain)[-1])


@pytest.mark.parametrize("quantization", ["8bit", "4bit"])
def test_the_models_own_logits_do_not_change(folder, cache_dir, quantization):
    without, drafting = (
        load_runner(folder, cache_dir, quantization=quantization, speculation=speculation)
        for speculation in (False, True)
    )
    assert (without.facts.has_mtp, drafting.facts.has_mtp) == (False, True)
    assert (
        drafting.facts.weight_bytes - without.facts.weight_bytes
        == drafting.facts.weight_types["mtp"]
    )
    assert drafting.facts.fingerprint != without.facts.fingerprint  # since their blocks differ
    tokens = random_tokens(40)
    assert np.array_equal(all_logits(drafting, tokens), all_logits(without, tokens))


@pytest.mark.parametrize("spare_blocks", [12, 2000])
@pytest.mark.parametrize("temperature", [0, 2])
def test_replies_are_the_same_with_it(folder, cache_dir, drafting, temperature, spare_blocks):
    facts = drafting.facts
    kv_bytes = facts.kv_bytes // facts.kv_blocks * (spare_blocks + 12 * facts.state_blocks)
    runner = load_runner(folder, cache_dir, speculation=True, kv_bytes=kv_bytes)
    sampling = Sampling(temperature=temperature, logit_bias=FEW_TOKENS, logprobs=2)
    fields = {"seed": 7, "max_tokens": 90, "sampling": sampling}
    jobs = [(10 * n, fields | {"prompt": random_tokens(30 + n, n // 2)}) for n in range(4)]
    worker = new_worker(runner, 64, 8, speculation=True)
    worker._drafter._model.cost.share = 0.02
    counts = []
    replies, _ = generate(worker, *jobs, on_frame=lambda frame: counts.append(frame.drafts))
    assert replies == generate(new_worker(load_runner(folder, cache_dir), 64, 8), *jobs)[0]
    proposed, accepted = np.sum([each.get("model", (0, 0)) for each in counts], axis=0)
    assert 5 < accepted < proposed
    assert worker.step().counters.kv_blocks_used == 0


def test_a_draft_model_takes_its_place(folder, cache_dir):
    runner = load_runner(folder, cache_dir, speculation=True, draft_model=str(folder))
    assert not runner.facts.has_mtp


def test_a_head_that_lacks_a_tensor_is_named(tmp_path, cache_dir):
    file = add_mtp(write_family(tmp_path, "qwen3_5")) / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if k != "mtp.norm.weight"}, file)
    with pytest.raises(StartupError, match=r"lack the tensor mtp\.norm\.weight"):
        load_runner(tmp_path, cache_dir, speculation=True)
