"""A token does not depend on its batch, its chunking, the thread count or the cache's state."""

from functools import partial

import numpy as np
import pytest

from briskgate.engine.batch import Batch, Fork, Span
from briskgate.protocol import Sampling
from tests.support.families import write_family
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import all_logits, last_state, load_runner, random_tokens

P, A, B = random_tokens(50, 1), random_tokens(9, 2), random_tokens(30, 3)


@pytest.fixture(
    scope="module",
    params=[
        ("llama", "8bit", "int16"),
        ("llama", "8bit", "int8"),
        ("llama", "4bit", "int8"),
        ("mistral window", "8bit", "int8"),
        ("qwen3", "8bit", "int16"),
        ("gpt2", "8bit", "int16"),
        ("gpt2", "4bit", "int8"),
        ("qwen3_moe", "8bit", "int8"),
        ("glm4_moe", "4bit", "int8"),
        ("gpt_oss mxfp4", "8bit", "int16"),
        ("gemma4 small", "8bit", "int16"),
        ("gemma4 experts", "8bit", "int16"),
        ("qwen3_5", "8bit", "int16"),
        ("qwen3_5_moe", "4bit", "int8"),
        ("lfm2", "8bit", "int8"),
        ("granite4", "8bit", "int8"),
    ],
    ids=" ".join,
)
def load(request, tmp_path_factory, cache_dir):
    name, quantization, activations = request.param
    model = write_family(tmp_path_factory.mktemp("model"), name)
    with pytest.MonkeyPatch.context() as patch:  # so that these short texts span several
        patch.setattr("briskgate.runners.cpu.kernels.attention.SHORTEST_SEGMENT", 32)
        yield partial(
            load_runner, model, cache_dir, quantization=quantization, activations=activations
        )


@pytest.fixture(scope="module")
def runner(load):
    return load()


def job(prompt, seed=7, max_tokens=20):
    sampling = Sampling(temperature=1.0, top_p=0.9, logprobs=3)
    return {"prompt": prompt, "seed": seed, "max_tokens": max_tokens, "sampling": sampling}


def cold(runner, fields, step_tokens=512):
    return generate(new_worker(runner, step_tokens, 8), (0, fields))[0][0]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("chunk", [1, 5, 16, 80])
def test_any_chunking_on_any_threads(load, runner, threads, chunk):
    tokens, other = P + B, load(threads=threads)
    expected = all_logits(runner, tokens)
    for start in range(0, len(tokens), chunk):
        span = Span(tokens[start : start + chunk], start, [9, 3, 7, 1, 5], 1, last_state(other))
        assert other.forward(Batch([span])).tobytes() == expected[start + chunk - 1].tobytes()


def test_alone_beside_a_long_prompt_or_joining_mid_decode(runner):
    others = [(0, job(random_tokens(200, 4), seed=1)), (2, job(B, seed=2, max_tokens=60))]
    expected = cold(runner, job(P))
    for arrival in (0, 3, 20):
        replies, _ = generate(new_worker(runner, 24, 8), *others, (arrival, job(P)))
        assert replies[-1] == expected
    assert cold(runner, job(P, seed=8)) != expected


def test_warm_prefixes_equal_cold_ones(runner):
    prompts = [P + A, P + B, P + A, P]
    expected = [cold(runner, job(prompt)) for prompt in prompts]
    arrivals = [(30 * turn, job(prompt)) for turn, prompt in enumerate(prompts)]
    replies, cached = generate(new_worker(runner, 64, 8), *arrivals)
    assert replies == expected
    if runner.facts.state_blocks:  # which resumes only from the end of a block
        assert cached == [0, 48, 48, 48]
    else:
        assert cached == [0, len(P), len(P + A) - 1, len(P) - 1]


def test_thirty_long_prompts_in_a_small_kv_budget(load, runner):
    budget = runner.facts.kv_bytes // runner.facts.kv_blocks * (17 + 2 * runner.facts.state_blocks)
    small = load(kv_bytes=budget)
    jobs = [job(random_tokens(60 + 3 * n, n), max_tokens=50) for n in range(30)]
    worker = new_worker(small, 64, 8)
    replies, _ = generate(worker, *((0, fields) for fields in jobs))
    counters = worker.step().counters
    assert (small.facts.kv_bytes, counters.kv_blocks_used) == (budget, 0)
    assert counters.preemptions > 0
    assert replies == [cold(runner, fields) for fields in jobs]


@pytest.mark.parametrize("depth", [0, 1, 2, 5])
def test_an_alternative_beside_a_chain_equals_the_same_token_in_the_chain(runner, depth):
    """The chain starts at position 30, and so crosses into a new block."""
    expected = all_logits(runner, [*B, *A[:depth], 7, 8])[-2:]
    expected_chain = all_logits(runner, B + A)[29:]
    table = [4, 2, 6]
    before, parted, chain_end, other = (last_state(runner, index) for index in range(4))
    runner.forward(Batch([Span(B[:29], 0, table, 0, before)]))
    index, slot = divmod(30 + depth, 16)
    forked = [*table[:index], 9]
    spans = [
        Span(B[29:] + A, 29, table, 10, before, {30 + depth: parted, 39: chain_end}),
        Span([7], 30 + depth, forked, 1, parted, {31 + depth: other}),
    ]
    found = runner.forward(Batch(spans, forks=[Fork(table[index], 9, slot)] if slot else []))
    assert found.tobytes() == expected_chain.tobytes() + expected[0].tobytes()
    following = runner.forward(Batch([Span([8], 31 + depth, [*forked, 10], 1, other)]))
    assert following.tobytes() == expected[1].tobytes()


def test_a_late_helper_never_disturbs_the_next_pass(load):
    crowded = load(threads=8)
    batches = [Batch([Span(tokens, 0, [0], 1, last_state(crowded))]) for tokens in (A, B[:3])]
    expected = [crowded.forward(batch).copy() for batch in batches]
    for turn in range(300):
        assert np.array_equal(crowded.forward(batches[turn % 2]), expected[turn % 2])
