from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from briskgate.protocol import Generate, Sampling
from briskgate.runners.sampling import NonFiniteLogitsError, Sampler, draw


def sampler(prompt=(0,), seed=0, end_tokens=(), **sampling):
    fields = {"prompt": list(prompt), "end_tokens": list(end_tokens), "seed": seed}
    return Sampler(Generate(id=0, max_tokens=9, sampling=Sampling(**sampling), **fields))


def choices(sampler, logits, count):
    return [sampler.choose(np.float32(logits))[0] for _ in range(count)]


@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.1, 2),
    top_k=st.sampled_from([0, 2, 7, 60_000]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 0.01]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_distribution_is_that_of_transformers(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).standard_normal(40, np.float32) * 2
    scores = transformers.TopKLogitsWarper(top_k or 40)(
        None, torch.tensor(logits / temperature)[None]
    )
    scores = transformers.MinPLogitsWarper(min_p)(
        None, transformers.TopPLogitsWarper(top_p)(None, scores)
    )
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    drawn = [draw(logits, sampling, (n + 0.5) / 200) for n in range(200)]
    shares = np.bincount(drawn, minlength=40) / 200
    np.testing.assert_allclose(shares, scores[0].softmax(-1), atol=1.01 / 200)


def test_draws_are_fair_over_positions_and_over_seeds():
    logits = np.log([0.6, 0.3, 0.1])
    by_position = choices(sampler(temperature=1), logits, 3000)
    by_seed = [choices(sampler(seed=seed, temperature=1), logits, 1)[0] for seed in range(3000)]
    for drawn in (by_position, by_seed):
        assert [Counter(drawn)[n] / 3000 for n in range(3)] == pytest.approx(
            [0.6, 0.3, 0.1], abs=0.03
        )


def test_a_draw_depends_on_the_position_not_on_earlier_draws():
    whole = choices(sampler([0], seed=5, temperature=1), [0] * 50, 10)
    assert choices(sampler([0, *whole[:4]], seed=5, temperature=1), [0] * 50, 6) == whole[4:]


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 1e-40}, {"temperature": 2, "top_p": 1e-9}, {"temperature": 2, "top_k": 1}],
)
def test_extreme_settings_are_greedy(sampling):
    assert choices(sampler(**sampling), [0, 1, 1, 0.99], 20) == [1] * 20


def test_a_barred_token_is_never_drawn_even_at_the_edges():
    scores = np.float32([-np.inf, 0, 0, -np.inf])
    assert [draw(scores, Sampling(temperature=1), point) for point in (0, 1 - 2**-53)] == [1, 2]


def test_presence_counts_once_and_frequency_each_time_and_neither_counts_the_prompt():
    assert choices(sampler([0], presence_penalty=1.5), [3, 2, 0], 4) == [0, 1, 0, 0]
    assert choices(sampler([0], frequency_penalty=0.6), [3, 2, 0], 5) == [0, 0, 1, 0, 1]


def test_repetition_penalty_counts_the_prompt_and_lowers_either_sign():
    assert choices(sampler([0], repetition_penalty=2), [3, 2, 1.6], 3) == [1, 2, 0]
    assert choices(sampler([0], repetition_penalty=2), [-1, -1.5, -9], 2) == [1, 0]


def test_min_tokens_outranks_a_bias_for_the_end():
    eager = sampler(end_tokens=[2], min_tokens=2, logit_bias={2: 100})
    assert choices(eager, [0, 1, 0], 3) == [1, 1, 2]


def test_logprobs_are_the_models_own():
    logits = np.float32([*np.log([0.2, 0.7, 0.1]), -np.inf])
    token, logprobs = sampler(logit_bias={2: 100}, logprobs=20).choose(logits)
    assert (token, logprobs.chosen) == (2, pytest.approx(np.log(0.1)))
    assert [id_ for id_, _ in logprobs.top] == [1, 0, 2, 3]
    assert logprobs.top[-1][1] == -9999


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_logits_are_an_error(bad):
    with pytest.raises(NonFiniteLogitsError):
        choices(sampler(), [0, bad, 1], 1)
